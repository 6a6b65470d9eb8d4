"""How an export's time and peak memory grow with the layers, the weights and the data. Needs Linux."""

import argparse
import multiprocessing
import os
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import nn

import ptekit

# Layers, width, precision and samples.
CASES = {
    "layers": [(6, 128, "fp32", 0), (60, 128, "fp32", 0), (6, 128, "int8-dynamic", 0), (60, 128, "int8-dynamic", 0)],
    "weights": [(6, width, precision, 0) for precision in ("fp32", "int8-dynamic") for width in (512, 1616)],
    "data": [(0, 0, "int8", 300), (0, 0, "int8", 3000)],
}


def resident_mb():
    """Of this process, and of its worker."""
    children = [pid for own in Path("/proc/self/task").glob("*/children") for pid in own.read_text().split()]
    sizes = (re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()) for pid in ("self", *children))
    caller, *others = (int(size[1]) / 1e3 if size else 0 for size in sizes)
    return caller, sum(others), caller + sum(others)


def build(layers, width):
    if not layers:
        import torchvision

        return torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True) for _ in range(layers))
    return nn.Sequential(*blocks).eval(), torch.randn(1, 32, width)


def measure(layers, width, precision, samples):
    """In a process of its own. Memory counts from after the imports, and so includes the model."""
    ptekit.export(nn.Linear(4, 4), (torch.randn(2, 4),), precision="int8-dynamic", cache=False)
    peaks, done = [before := resident_mb()], threading.Event()

    def watch():
        while not done.wait(0.02):
            peaks.append(resident_mb())

    (watcher := threading.Thread(target=watch)).start()
    module, x = build(layers, width)
    data = (torch.randn_like(x) for _ in range(samples)) if samples else None
    with tempfile.TemporaryDirectory() as os.environ["PTEKIT_CACHE"]:
        start = time.perf_counter()
        ptekit.export(module, (x,), precision=precision, data=data, min_sqnr=None if precision == "fp32" else 0)
        seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    weights = sum(own.nbytes for own in module.parameters()) / 1e6
    grown = " | ".join(f"{max(own) - base:.0f}" for own, base in zip(zip(*peaks, strict=True), before, strict=True))
    case = f"{layers or 'ResNet-18'} | {weights:.0f} | {precision} | {samples}"
    print(f"| {case} | {seconds:.1f} | {grown} | {before[2]:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grow", action="append", choices=CASES, help="default: each in turn")
    print("| Layers | Weights MB | Precision | Samples | Seconds | Caller MB | Worker MB | Both MB | Imports MB |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    for case in (case for name in parser.parse_args().grow or CASES for case in CASES[name]):
        (process := multiprocessing.get_context("spawn").Process(target=measure, args=case)).start()
        process.join()


if __name__ == "__main__":
    main()
