"""Time ptekit, the stock CUDA flow, eager and torch.compile on this machine's GPU, in turns, in one run.

Each takes its inputs from host memory and returns its output there, as a .pte does.
"""

import argparse
import copy
import os
import re
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from gpu_flows import MODELS, batches, cast, stock
from workloads import load_workload, sqnr_db

import ptekit
from ptekit.binary import Binary
from ptekit.targets import find_target
from ptekit.upstream.runtime import load_method, stock_runtime

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
WARM_UP = 5  # The runtime captures its CUDA graph on the fourth call.


@dataclass
class Case:
    """One model at one batch size. Its methods give a function from inputs to the output."""

    module: torch.nn.Module
    inputs: list
    folder: Path
    """Files are kept here, and one that is found is not built again."""

    def stock(self, precision, replay=False):
        binary = self._kept(f"stock-{precision}", lambda: stock(self.module, self.inputs[0], DTYPES[precision]))
        runtime = stock_runtime()
        runtime.backend_registry.set_option("CudaBackend", {"enable_cuda_graph_for_method": "forward" * replay})
        forward = load_method(binary.pte, "forward", str(self.folder / f"stock-{precision}.ptd"))
        return lambda inputs: forward(cast(inputs, DTYPES[precision]))[0]

    def ours(self, precision, by_rule=False):
        target = find_target("cuda")

        def export():
            with patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if by_rule else {}):
                program = ptekit.export(self.module, self.inputs[0], target=target, precision=precision, check=False)
            return Binary(program.buffer, program.companions[".ptd"])

        forward = target.open(self._kept(f"{'rule' if by_rule else 'tuned'}-{precision}", export), "forward")
        return lambda inputs: forward(inputs)[0]

    def pytorch(self, precision, compiled=False):
        module = copy.deepcopy(self.module).to("cuda", DTYPES[precision])
        module = torch.compile(module, mode="max-autotune", dynamic=False) if compiled else module
        return lambda inputs: module(*(x.cuda() for x in cast(inputs, DTYPES[precision]))).cpu()

    def _kept(self, name, build):
        pte, ptd = self.folder / f"{name}.pte", self.folder / f"{name}.ptd"
        if not pte.exists():
            binary = build()
            self.folder.mkdir(parents=True, exist_ok=True)
            ptd.write_bytes(binary.ptd)
            pte.write_bytes(binary.pte)
        return Binary(pte.read_bytes(), ptd.read_bytes())


def contenders():
    others = {
        "stock": Case.stock,
        "stock with a CUDA graph": partial(Case.stock, replay=True),
        "eager": Case.pytorch,
        "torch.compile": partial(Case.pytorch, compiled=True),
    }
    ours = {"ptekit": Case.ours, "ptekit cross-compiled": partial(Case.ours, by_rule=True)}
    every = [str(precision) for precision in find_target("cuda").precisions()]
    return {(flow, x): build for flow, build in (others | ours).items() for x in (every if flow in ours else DTYPES)}


def compare(case, rounds):
    """Return each contender's milliseconds, SQNR, and share of predictions that equal those of eager in float32."""
    inputs, runners, errors = case.inputs, {}, {}
    expected = torch.cat([*map(case.pytorch("fp32"), inputs)])
    torch.compiler.reset()
    for (flow, precision), build in contenders().items():
        try:
            run = build(case, precision)
            actual = torch.cat([run(batch).float().clone() for batch in inputs * WARM_UP][-len(inputs) :])
        except Exception as error:
            print(f"{flow} in {precision} failed: {error!r:.300}", flush=True)
            continue
        runners[flow, precision] = run
        errors[flow, precision] = sqnr_db(expected, actual), (expected.argmax(1) == actual.argmax(1)).float().mean()
    seconds = {key: [] for key in runners}
    for _ in range(rounds):
        for key, run in runners.items():
            run(inputs[0])  # Each is timed after itself, with the caches as a server would have them.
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
    parser.add_argument("--files", type=Path, help="a folder to keep the exported files in, for the next run")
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
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(options.files or scratch, re.sub(r"\W", "-", f"{name}-{size}"))
                results = compare(Case(workload.module, batches(workload, size), folder), options.rounds)
            wide, narrow = (results.get(("stock", precision), [float("nan")])[0] for precision in DTYPES)
            for (flow, precision), (ms, db, same) in results.items():
                figures = f"{ms:.2f} | {wide / ms:.2f}x | {narrow / ms:.2f}x | {db:.1f} | {same:.0%}"
                print(f"| {name} | {size} | {flow} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
