"""With no GPU: count the kernel launches of one call, in the stock CUDA flow's file and in ptekit's.

The stock flow cannot compile without a GPU, so it borrows ptekit's stand-ins for one, and nothing else.
"""

import argparse
import re
import time
from pathlib import Path
from unittest.mock import patch

import torch
from gpu_flows import MODELS, stock
from workloads import load_workload

import ptekit
from ptekit.precision import Precision
from ptekit.targets.cuda.architectures import ARCHITECTURES
from ptekit.targets.cuda.toolchain import build_driver_stub, cuda_home
from ptekit.upstream.cuda.cross import without_gpu
from ptekit.worker import scratch

CHIP = "sm_90"


def launches(source):
    return len(re.findall(r"^\s+call_\w+\(", re.search(r"::run_impl\(.*?\n}", source, re.DOTALL)[0], re.MULTILINE))


def stock_source(workload, precision):
    folder, home = scratch.make_folder(), cuda_home()
    build_driver_stub(home, folder)
    try:
        with (
            patch.dict("os.environ", CUDA_HOME=str(home), LIBRARY_PATH=str(folder)),
            patch("torch.utils.cpp_extension.CUDA_HOME", str(home)),
            torch._inductor.config.patch({"aot_inductor.output_path": str(folder)}),
            without_gpu(ARCHITECTURES[CHIP]),
        ):
            stock(
                workload.module, workload.samples[0], torch.bfloat16 if precision is Precision.BF16 else torch.float32
            )
        return next(Path(folder).glob("*.wrapper.cpp")).read_text()
    finally:
        scratch.remove(folder)


def our_source(workload, precision):
    options = {"target": f"cuda:{CHIP}", "precision": precision, "dump_delegates": True}
    return ptekit.export(workload.module, workload.samples[0], **options).companions[".delegate0.cpp"].decode()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="names as for ptekit export")
    print("| Model | Precision | Stock launches | ptekit launches | Stock export s | ptekit export s |")
    print("|---|---|---|---|---|---|")
    for name in parser.parse_args().models:
        workload = load_workload(MODELS.get(name, name), None)
        for precision in (Precision.FP32, Precision.BF16):
            counts, seconds = [], []
            for build in (stock_source, our_source):
                start = time.perf_counter()
                counts.append(launches(build(workload, precision)))
                seconds.append(round(time.perf_counter() - start))
            print(f"| {name} | {precision} | {' | '.join(map(str, counts + seconds))} |", flush=True)


if __name__ == "__main__":
    main()
