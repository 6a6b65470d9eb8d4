"""Find this machine's GPU, without torch."""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# In another process, since a process that has started CUDA cannot fork and use it.
_ASK_THE_DRIVER = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
version, device, major, minor = (ctypes.c_int() for _ in range(4))
driver.cuDriverGetVersion(ctypes.byref(version))
if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)):
    driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
print(version.value // 1000, 10 * major.value + minor.value)
"""
_SECONDS = 60


@dataclass(frozen=True)
class Gpu:
    """The first visible one."""

    sm: int | None = None
    obstacle: str = ""
    """Why there is none to use, and the fix."""


def find_gpu() -> Gpu:
    return _find_gpu(*map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "LD_PRELOAD")))


@cache
def _find_gpu(*_environment: str | None) -> Gpu:
    if not (package_folder("executorch") / "lib" / "libexecutorch_backend_cuda.so").exists():
        return Gpu(obstacle="This build of ExecuTorch has no CUDA runtime. Install one that has.")
    try:
        command = [sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, check=True).stdout
    except subprocess.SubprocessError:
        return Gpu(obstacle="No NVIDIA driver answers. Install one or, in a container, pass the GPU through.")
    version, sm = map(int, answer.split())
    if not sm:
        return Gpu(obstacle="NVIDIA's driver shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    if version < (needed := cuda_major() or 0):
        return Gpu(obstacle=f"NVIDIA's driver is for CUDA {version}, and the runtime needs {needed}. Update it.")
    return Gpu(sm)


def cuda_major() -> int | None:
    """Give the version of CUDA that torch was built for, if any."""
    version = runpy.run_path(str(package_folder("torch") / "version.py"))["cuda"]
    return int(version.split(".")[0]) if version else None


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    assert spec is not None and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations)))
