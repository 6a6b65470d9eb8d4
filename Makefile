PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_MODEL := distilbert/distilbert-base-uncased-finetuned-sst-2-english

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	$(BIN)/ptekit export $(DEMO_MODEL) -p int8-dynamic -o build/sst2.pte
	$(BIN)/ptekit run build/sst2.pte "a charming film"

# A test mostly waits for its worker, so two run at once. Torch's idle threads would otherwise spin,
# and with no bytecode each of the many processes would compile the source again.
test: $(VENV)/.installed
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[bench]'
	$(BIN)/python benchmarks/latency.py $(ARGS)

# uv installs these packages many times faster than pip.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "ptekit needs Python 3.11 to 3.14. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --compile-bytecode --python $(BIN)/python --editable '.[dev,ethos-u,neutron,openvino,qnn,ray]'
	touch $@
