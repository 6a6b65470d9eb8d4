"""A causal language model in 4 bits: ptekit beside the stock route, optimum-executorch and llama.cpp, on one thread.

language.py MODEL TUNE.txt TEST.txt FOLDER [--optimum PYTHON] [--llama-cpp PYTHON GGUF]

A file that is already in FOLDER is timed as it is, and its export is not.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

from ptekit.upstream.runtime import load_method, stock_runtime

CONTEXT, PROMPT, STEPS, ROUNDS = 512, 64, 64, 7
_LLAMA_CPP = """
import sys, time, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)
for line in sys.stdin:
    tokens, prompt = eval(line)
    model.reset()
    start = time.perf_counter()
    model.eval(tokens[:prompt])
    middle = time.perf_counter()
    for token in tokens[prompt:]:
        model.eval([token])
    print(middle - start, time.perf_counter() - middle, flush=True)
"""


def export(file: Path, *command: object) -> float | None:
    if file.exists():
        return None
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return round(time.perf_counter() - start, 1)


def stepper(file: Path):
    forward = load_method(file.read_bytes(), "forward")
    return lambda tokens, start: forward([tokens[None].clone(), torch.arange(start, start + len(tokens))])[0][0, -1]


def timer(step):
    def seconds(tokens):
        start = time.perf_counter()
        step(tokens[:PROMPT], 0)
        middle = time.perf_counter()
        for position in range(PROMPT, len(tokens)):
            step(tokens[position : position + 1], position)
        return middle - start, time.perf_counter() - middle

    return seconds


def llama_cpp_timer(python: str, gguf: str):
    child = subprocess.Popen([python, "-c", _LLAMA_CPP, gguf], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def seconds(tokens):
        print(json.dumps([tokens.tolist(), PROMPT]), file=child.stdin, flush=True)
        return tuple(map(float, child.stdout.readline().split()))

    return seconds


def perplexity(scores_of, windows) -> float:
    losses = [torch.nn.functional.cross_entropy(scores_of(window), window[1:]) for window in windows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "tune", "test", "folder"):
        parser.add_argument(name)
    parser.add_argument("--optimum", metavar="PYTHON")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("PYTHON", "GGUF"))
    parser.add_argument("--windows", type=int, default=8, help="How many spans of the test text give the perplexity.")
    options = parser.parse_args()
    folder, flows = Path(options.folder), Path(__file__).with_name("language_flows.py")
    folder.mkdir(exist_ok=True)
    ours = [sys.executable, "-m", "ptekit", "export", options.model, "-p", "int4", "--data", options.tune]
    ours += ["--context", CONTEXT, "--no-cache", "--save-plan"]
    commands = {
        "budget": [*ours, "-o"],
        "all-4-bit": [*ours, "--max-drop", 100, "-o"],
        "from-plan": [*ours, "--max-drop", 100, "--plan", folder / "all-4-bit.plan.json", "-o"],
        "stock": [sys.executable, flows, "stock", options.model, CONTEXT],
    } | ({"optimum": [options.optimum, flows, "optimum", options.model, CONTEXT]} if options.optimum else {})
    files = {name: folder / f"{name}.pte" for name in commands}
    rows = {name: {"export s": export(files[name], *command, files[name])} for name, command in commands.items()}

    stock_runtime()
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(1)
    text = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(options.model)(Path(options.test).read_text()).input_ids
    )
    steppers = {name: stepper(file) for name, file in files.items() if name != "from-plan"}
    timers = {name: timer(step) for name, step in steppers.items()}
    timers |= {"llama.cpp": llama_cpp_timer(*options.llama_cpp)} if options.llama_cpp else {}
    rounds = [{name: own(text[: PROMPT + STEPS]) for name, own in timers.items()} for _ in range(ROUNDS)]
    for name in timers:
        prefill, decode = (min(own[name][part] for own in rounds) for part in range(2))
        size = (files[name] if name in files else Path(options.llama_cpp[1])).stat().st_size
        rows.setdefault(name, {}).update(
            {"MB": round(size / 1e6), "prefill/s": round(PROMPT / prefill), "decode/s": round(STEPS / decode)}
        )

    starts = torch.linspace(0, len(text) - CONTEXT, options.windows).long()
    if windows := [text[start : start + CONTEXT - 1] for start in starts]:
        eager = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        with torch.no_grad():
            exact = perplexity(lambda window: eager(window[None, :-1]).logits[0], windows)
        for name in steppers.keys() - {"stock"}:  # It is slow, and rounds as optimum does.
            step = steppers[name]
            own = perplexity(
                lambda x, step=step: torch.stack([step(x[i : i + 1], i) for i in range(len(x) - 1)]), windows
            )
            rows[name]["perplexity"] = f"{exact:.2f} -> {own:.2f} ({own / exact - 1:+.1%})"
    for name, row in rows.items():
        print(f"{name:<10}", ", ".join(f"{key} {value}" for key, value in row.items()))


if __name__ == "__main__":
    main()
