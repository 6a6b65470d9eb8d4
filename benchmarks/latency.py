"""Time stock ExecuTorch, ptekit and ONNX Runtime in turns, in one run, and print each one's error against eager."""

import argparse
import logging
import statistics
import time
import warnings
from collections import defaultdict

import torch
from contenders import CONTENDERS
from workloads import MODELS, load_workload, sqnr_db


def compare(workload, precision, rounds):
    """Return each contender's export seconds, size, milliseconds and SQNR."""
    expected = torch.cat([workload.module(*inputs) for inputs in workload.samples])
    results, runners = {}, {}
    for name, build in CONTENDERS.items():
        start = time.perf_counter()
        size, runners[name] = build(workload, precision)
        results[name] = {"export": time.perf_counter() - start, "size": size}
        results[name]["sqnr"] = sqnr_db(expected, torch.cat([runners[name](inputs) for inputs in workload.samples]))
    seconds = defaultdict(list)
    # In turns, so that a noisy neighbour slows all alike.
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run(workload.samples[0])
            seconds[name].append(time.perf_counter() - start)
    return {name: {**result, "ms": 1e3 * statistics.median(seconds[name])} for name, result in results.items()}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="names as for ptekit export")
    parser.add_argument("--data", help="a folder with photos, recordings and .tsv sentences; default: made-up inputs")
    parser.add_argument("--precision", action="append", choices=["fp32", "int8-dynamic"], help="default: both")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Model | Precision | Flow | ms | Speed against stock | SQNR dB | MB | Export s |")
    print("|---|---|---|---|---|---|---|---|")
    gains = defaultdict(list)
    for name in options.models:
        workload = load_workload(name, options.data)
        for precision in options.precision or ["fp32", "int8-dynamic"]:
            results = compare(workload, precision, options.rounds)
            for flow, result in results.items():
                gain = results["stock"]["ms"] / result["ms"]
                gains[precision, flow].append(gain)
                figures = "{ms:.1f} | {gain:.2f}x | {sqnr:.1f} | {mb:.0f} | {export:.0f}"
                cells = figures.format(**result, gain=gain, mb=result["size"] / 1e6)
                print(f"| {name} | {precision} | {flow} | {cells} |", flush=True)
    print()
    for (precision, flow), ratios in gains.items():
        if flow != "stock":
            print(f"{precision}, {flow}: {statistics.geometric_mean(ratios):.2f}x stock (geometric mean)")


if __name__ == "__main__":
    main()
