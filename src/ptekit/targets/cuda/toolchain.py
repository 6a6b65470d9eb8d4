"""The programs that compile for CUDA: a C++ compiler for the host code, and NVIDIA's toolkit."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ptekit.errors import PtekitError
from ptekit.targets.cuda.gpu import cuda_major

PORTABLE_CPUS = {"x86_64": "x86-64-v2", "aarch64": "armv8-a"}
_BUILD_TOOLS = "Install g++ 11 or newer (on Debian: apt install g++), or name a compiler in CXX."


def missing_toolchain() -> str | None:
    return _missing_toolchain(*map(os.environ.get, ("PATH", "CXX", "CUDA_HOME", "CUDA_PATH")))


@cache
def _missing_toolchain(*_environment: str | None) -> str | None:
    if platform.system() != "Linux" or platform.machine() not in PORTABLE_CPUS:
        return "Compiling for CUDA needs Linux, on x86-64 or Arm."
    if (major := cuda_major()) is None or not find_spec("triton"):
        return "This build of torch has no CUDA support. Install a CUDA build, which brings Triton."
    if not shutil.which(compiler := cpp_compiler()):
        return f"The C++ compiler {compiler} was not found. {_BUILD_TOOLS}"
    if _run(compiler, "-std=c++20", "-xc++", "-fsyntax-only", "-", stdin="#include <compare>").returncode:
        return f"{compiler} does not compile C++20. {_BUILD_TOOLS}"
    if absent := [tool for tool in ("ld", "nm", "objcopy") if not shutil.which(tool)]:
        return f"{absent[0]} was not found. Install binutils."
    fix = f"Install NVIDIA's CUDA Toolkit {major}, and put its nvcc on PATH or point CUDA_HOME at it."
    if (home := cuda_home()) is None:
        return f"No CUDA toolkit was found. {fix}"
    if absent := [name for name in ("include/cuda.h", "bin/nvcc", "bin/fatbinary") if not (home / name).exists()]:
        return f"The CUDA toolkit in {home} has no {absent[0]}. {fix}"
    version = re.search(r"define CUDA_VERSION (\d+)", (home / "include/cuda.h").read_text())
    if not version or int(version[1]) // 1000 != major:
        return f"The CUDA toolkit in {home} is not version {major}, which torch and the runtime were built for. {fix}"
    return None


def cpp_compiler() -> str:
    return os.environ.get("CXX", "g++")


def cuda_home() -> Path | None:
    """Ask nvcc where its toolkit is. Torch guesses from nvcc's path, which is wrong for a link or a wrapper."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named)
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    top = nvcc and re.search(r"^#\$ TOP=(.+)$", _run(nvcc, "--dryrun", "-E", "none.cu").stderr, re.MULTILINE)
    return Path(top[1]).resolve() if top else None


def build_driver_stub(home: Path, folder: Path) -> None:
    """Host code links to libcuda, and not every toolkit has a stub. The linker would drop an empty one as unneeded."""
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", (home / "include/cuda.h").read_text())))
    source = "".join(f"void {name}(void) {{}}\n" for name in names)
    flags = ("-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", str(folder / "libcuda.so"))
    if (done := _run(cpp_compiler(), *flags, stdin=source)).returncode:
        raise PtekitError(f"{cpp_compiler()} cannot build a shared library: {done.stderr}\n  {_BUILD_TOOLS}")


def symbols(library: Path, *, defined: bool) -> set[str]:
    """List what a shared library offers or needs, with the version of each symbol after an @."""
    listing = _run("nm", "--dynamic", "--defined-only" if defined else "--undefined-only", str(library)).stdout
    return {line.split()[-1] for line in listing.splitlines() if line.split()[-2] != "w"}


def _run(*command: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=stdin, text=True, capture_output=True)
