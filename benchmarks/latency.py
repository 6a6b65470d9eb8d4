"""Export with stock ExecuTorch, ptekit and ONNX Runtime, and time the three files in turns, in one run."""

import argparse
import gc
import logging
import os
import statistics
import time
import warnings
from collections import defaultdict

import torch
from contenders import CONTENDERS, milliseconds, planned_bytes
from workloads import MODELS, Workload, load_workload, sqnr_db

CORES = len(os.sched_getaffinity(0))


def compare(workload, precision):
    expected = torch.cat([workload.module(*inputs) for inputs in workload.samples])
    results, files = defaultdict(dict), {}
    for name, (export, _) in CONTENDERS.items():
        gc.collect()
        start = time.perf_counter()
        files[name] = export(workload, precision)
        results[name] = {"export": time.perf_counter() - start, "mb": len(files[name]) / 1e6}
        results[name]["planned"] = "" if name == "ONNX Runtime" else f"{planned_bytes(files[name]) / 1e6:.2f}"
    for column, threads in (("one", 1), ("all", CORES)):
        runners = {name: load(files[name], threads) for name, (_, load) in CONTENDERS.items()}
        for name, ms in milliseconds(runners, workload.samples[0], pause=0.1 * (threads > 1)).items():
            results[name][column] = ms
    for name, run in runners.items():
        results[name]["sqnr"] = sqnr_db(expected, torch.cat([run(inputs).clone() for inputs in workload.samples]))
    return results


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="names as for ptekit export")
    parser.add_argument("--data", help="a folder with photos, recordings and .tsv sentences; default: made-up inputs")
    parser.add_argument("--precision", action="append", choices=["fp32", "int8-dynamic"], help="default: both")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for export, _ in CONTENDERS.values():  # So that no time includes imports.
        export(Workload("", torch.nn.Linear(4, 4), [(torch.randn(1, 2, 4),)]), "int8-dynamic")
    print(f"| Model | Precision | Flow | ms, 1 thread | ms, {CORES} threads | SQNR dB | MB | Planned MB | Export s |")
    print("|---|---|---|---|---|---|---|---|---|")
    gains = defaultdict(list)
    for name in options.models:
        workload = load_workload(name, options.data)
        for precision in options.precision or ["fp32", "int8-dynamic"]:
            for flow, own in (results := compare(workload, precision)).items():
                cells = "{one:.2f} | {all:.2f} | {sqnr:.1f} | {mb:.0f} | {planned} | {export:.1f}".format(**own)
                print(f"| {name} | {precision} | {flow} | {cells} |", flush=True)
                gains[precision, flow].append([results["stock"][key] / own[key] for key in ("one", "all", "export")])
    print("\nSpeed against stock, as geometric means:")
    for (precision, flow), ratios in gains.items():
        if flow != "stock":
            one, every, export = map(statistics.geometric_mean, zip(*ratios, strict=True))
            print(f"{precision}, {flow}: {one:.2f}x on 1 thread, {every:.2f}x on {CORES}; export {export:.2f}x")


if __name__ == "__main__":
    main()
