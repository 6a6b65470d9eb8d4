"""ExecuTorch's Python runtime."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ptekit.targets.flow import Forward


def stock_runtime() -> Any:
    runtime = import_module("executorch.runtime")
    # Second, always: loaded first, the quantized kernels make XNNPACK several times slower.
    import_module("executorch.kernels.quantized")
    _load_llm_kernels(Path(runtime.__path__[0]).parent)
    return runtime.Runtime.get()


@cache
def _load_llm_kernels(package: Path) -> None:
    """Their own module would also import the compiler, which takes seconds."""
    for library in package.glob("extension/llm/custom_ops/*custom_ops_aot_lib.*"):
        import_module("torch").ops.load_library(library)


def load_methods(pte: bytes, names: Sequence[str], data_path: str | None = None) -> dict[str, Forward]:
    """They share their state. All load before any runs, since loading sets that to its initial values."""
    program = stock_runtime().load_program(pte, data_path=data_path)
    # The program owns the methods' memory, so it must live as long.
    return {name: partial(_execute, program, program.load_method(name)) for name in names}


def load_method(pte: bytes, name: str, data_path: str | None = None) -> Forward:
    return load_methods(pte, [name], data_path)[name]


def _execute(_owner: Any, method: Any, inputs: Sequence[Any]) -> Any:
    return method.execute(inputs)


def thread_count() -> int:
    return int(import_module("executorch.extension.pybindings.portable_lib")._threadpool_get_thread_count())
