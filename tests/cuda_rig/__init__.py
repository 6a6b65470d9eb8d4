"""Run CUDA programs through the stock runtime with no GPU.

`driver.cpp` stands in for CUDA, and hands each launch to Triton's interpreter. That tries the files, the host code, the
launch grids and arguments, CUDA graphs and the kernels' source, and catches reads and writes out of bounds. It does not
run the cubins, so it shows nothing of ptxas, races or speed.
"""

import hashlib
import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from ptekit.targets.cuda import Cuda
from ptekit.targets.cuda.gpu import find_gpu
from ptekit.targets.cuda.toolchain import cpp_compiler, cuda_home
from ptekit.worker import shared_worker

HERE = Path(__file__).parent


def obstacle():
    """Say why the rig cannot work here, if it cannot."""
    if "no CUDA runtime" in (gpu := find_gpu()).obstacle:
        return gpu.obstacle
    return "this machine has a real GPU; hide it with CUDA_VISIBLE_DEVICES=''" if gpu.sm else Cuda().missing_sdk()


@dataclass(frozen=True)
class Recorded(Cuda):
    """Always cross-compiles, and notes in `folder` what each cubin was compiled from."""

    folder: str = ""
    is_native = False

    def compiler_environment(self):
        return {**super().compiler_environment(), "TRITON_INTERPRET": "0", "LD_PRELOAD": ""}

    def lower(self, programs, options):
        from triton import knobs

        with knobs.compilation.scope():
            knobs.compilation.listener = self._record
            return super().lower(programs, options)

    def _record(self, *, src, metadata, metadata_group, **_):
        cubin = Path(metadata_group[f"{metadata['name']}.cubin"]).read_bytes()
        constants = {src.fn.arg_names[index]: value for (index,), value in src.constants.items()}
        record = {
            "source": Path(src.fn.fn.__code__.co_filename).read_text(),
            "arguments": {name: src.signature[name] for name in src.fn.arg_names if name not in constants},
            "constants": constants,
        }
        place = Path(self.folder, hashlib.sha256(metadata["name"].encode()).hexdigest())
        place.mkdir(exist_ok=True)
        (stem := place / hashlib.sha256(cubin).hexdigest()).with_suffix(".cubin").write_bytes(cubin)
        stem.with_suffix(".json").write_text(json.dumps(record))


class Rig:
    def __init__(self, folder):
        self.folder, self._driver = folder, folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{cuda_home() / 'include'}"]
        subprocess.run([cpp_compiler(), *flags, HERE / "driver.cpp", "-o", self._driver], check=True)

    def target(self, chip="sm_90"):
        return Recorded(chip, folder=str(self.folder))

    def environment(self, sm=90, version=13000):
        """The variables of a machine with this GPU. Preloading puts the driver ahead of the real libcudart too."""
        return {
            "CUDA_VISIBLE_DEVICES": "0",
            "LD_PRELOAD": str(self._driver),
            "PYTHONPATH": str(HERE.parent),
            "TRITON_INTERPRET": "1",
            "RIG_FOLDER": str(self.folder),
            "RIG_SM": str(sm),
            "RIG_VERSION": str(version),
        }

    @contextmanager
    def plugged_in(self):
        """Meanwhile this process and its runtime see an sm_90 GPU."""
        shared_worker().stop()
        try:
            with patch.dict(os.environ, self.environment()):
                yield
        finally:
            shared_worker().stop()

    def take_log(self):
        """Give what happened since the last call: each kernel's name as it ran, and "replay" for each CUDA graph."""
        log = self.folder / "log"
        lines = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines
