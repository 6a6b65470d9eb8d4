"""Time ptekit, the stock CUDA flow, eager and torch.compile on this machine's GPU, in turns, in one run.

Each takes its inputs from host memory and returns its output there, as a .pte does.
"""

import argparse
import copy
import statistics
import time
from functools import partial

import torch
from gpu_flows import MODELS, batches, cast, stock
from workloads import load_workload, sqnr_db

import ptekit
from ptekit.binary import Binary
from ptekit.targets import find_target

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
WARM_UP = 5  # The runtime captures its CUDA graph on the fourth call.


def on_executorch(binary, dtype=torch.float32):
    forward = find_target("cuda").open(binary, "forward")
    return lambda inputs: forward(cast(inputs, dtype))[0]


def stock_file(module, example, precision):
    return on_executorch(stock(module, example, DTYPES[precision]), DTYPES[precision])


def our_file(module, example, precision):
    program = ptekit.export(module, example, target="cuda", precision=precision)
    return on_executorch(Binary(program.buffer, program.companions[".ptd"]))


def in_pytorch(module, example, precision, compiled=False):
    module = copy.deepcopy(module).to("cuda", DTYPES[precision])
    module = torch.compile(module, mode="max-autotune", dynamic=False) if compiled else module
    return lambda inputs: module(*(x.cuda() for x in cast(inputs, DTYPES[precision]))).cpu()


def contenders():
    others = {"stock": stock_file, "eager": in_pytorch, "torch.compile": partial(in_pytorch, compiled=True)}
    ours = {("ptekit", str(precision)): our_file for precision in find_target("cuda").precisions()}
    return {(flow, precision): build for flow, build in others.items() for precision in DTYPES} | ours


def compare(module, inputs, rounds):
    """Return each contender's milliseconds, SQNR, and share of predictions that equal the float model's on the CPU."""
    expected = torch.cat([module(*batch) for batch in inputs])
    runners, errors = {}, {}
    torch.compiler.reset()
    for (flow, precision), build in contenders().items():
        try:
            run = build(module, inputs[0], precision)
            actual = torch.cat([run(batch).float() for batch in inputs * WARM_UP][-len(inputs) :])
        except Exception as error:
            print(f"{flow} in {precision} failed: {error!r:.300}", flush=True)
            continue
        runners[flow, precision] = run
        errors[flow, precision] = sqnr_db(expected, actual), (expected.argmax(1) == actual.argmax(1)).float().mean()
    seconds = {key: [] for key in runners}
    for _ in range(rounds):
        for key, run in runners.items():
            start = time.perf_counter()
            run(inputs[0])
            seconds[key].append(time.perf_counter() - start)
    return {key: (1e3 * statistics.median(seconds[key]), *errors[key]) for key in runners}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="classifiers, named as for ptekit export")
    parser.add_argument("--data", help="a folder with photos and .tsv sentences; default: made-up inputs")
    parser.add_argument("--batch", type=int, action="append", help="default: 1 and 32")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    try:
        print(f"{find_target('cuda')}: {torch.cuda.get_device_name()}\n")
    except ptekit.PtekitError as error:
        parser.exit(1, f"{error}\n")
    torch.backends.cudnn.allow_tf32 = False  # So that fp32 means the same in every row.
    print("| Model | Batch | Flow | Precision | ms | Against stock fp32 | Against stock bf16 | SQNR dB | Same top-1 |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name in options.models:
        workload = load_workload(MODELS.get(name, name), options.data)
        for size in options.batch or (1, 32):
            results = compare(workload.module, batches(workload, size), options.rounds)
            wide, narrow = (results.get(("stock", precision), [float("nan")])[0] for precision in DTYPES)
            for (flow, precision), (ms, db, same) in results.items():
                figures = f"{ms:.2f} | {wide / ms:.2f}x | {narrow / ms:.2f}x | {db:.1f} | {same:.0%}"
                print(f"| {name} | {size} | {flow} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
