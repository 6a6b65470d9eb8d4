"""Run AOTInductor for ExecuTorch: with our settings, in a folder of its own, and with a look at what it built."""

from __future__ import annotations

import os
import platform
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor.config
from torch import fx
from torch.utils import cpp_extension

from ptekit.errors import CompilerFaultError
from ptekit.precision import Precision
from ptekit.targets.cuda.architectures import Architecture
from ptekit.targets.cuda.gpu import package_folder
from ptekit.targets.cuda.toolchain import PORTABLE_CPUS, build_driver_stub, cpp_compiler, cuda_home, symbols
from ptekit.upstream.cuda.cross import without_gpu
from ptekit.upstream.cuda.layouts import choose_layouts, fusing_into_convolutions
from ptekit.worker import scratch

_RUNTIME_LIBRARY = "backends/cuda/libaoti_cuda_shims.so"


@dataclass(frozen=True)
class Build:
    library: bytes
    source: bytes
    needs: set[str]


@dataclass
class Builder:
    """Stands where ExecuTorch calls `aot_compile`, once for each partition."""

    compile: Any
    folder: Path
    """It goes with this object. ExecuTorch keeps the weights there until the program is emitted."""
    builds: list[Build] = field(default_factory=list)

    def __call__(self, module: fx.GraphModule, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not all(isinstance(x, torch.Tensor) for x in inputs):
            raise CompilerFaultError("ExecuTorch's CUDA runtime passes only tensors to a delegate.")
        # By default two exports of one model share a folder, and each deletes the library when it is done.
        place = tempfile.mkdtemp(dir=self.folder)
        choose_layouts(module)
        paths = self.compile(module, inputs, options=options | {"aot_inductor.output_path": place})
        files = [Path(path) for path in paths if isinstance(path, str)]
        library = next(file for file in files if file.name.endswith(".wrapper.so"))
        needs = symbols(library, defined=False)
        _require_in_runtime(needs)
        source = b"\n".join(file.read_bytes() for file in files if file.suffix == ".cpp")
        self.builds.append(Build(library.read_bytes(), source, needs))
        return paths

    def requirements(self) -> str:
        """The host code inherits the versions of this machine's libraries."""
        needs = " ".join(need for build in self.builds for need in build.needs)
        newest = [
            f"{name} {max(found, key=lambda version: [*map(int, version.split('.'))])}"
            for name in ("GLIBC", "GLIBCXX")
            if (found := re.findall(rf"@{name}_([\d.]+)", needs))
        ]
        return (
            f"The host code needs Linux on {PORTABLE_CPUS[platform.machine()]}, with {' and '.join(newest)} or newer."
        )


@contextmanager
def building(precision: Precision, absent: Architecture | None) -> Iterator[Builder]:
    if isinstance(stock := torch._inductor.aot_compile, Builder):
        yield stock  # An earlier method's flow has set everything up.
        return
    home = cuda_home()
    assert home is not None
    settings = {
        "cpp.cxx": (None, cpp_compiler()),  # The default is what CXX was when Inductor was imported.
        "cpp.march": PORTABLE_CPUS[platform.machine()],  # The default is this machine's own CPU.
        "cpp.vec_isa_ok": False,  # So are the vector instructions, which it also takes ten seconds to find.
        "aot_inductor.enable_line_tables": False,  # They would be most of the .pte.
        "aot_inductor.precompile_headers": False,  # That needs openssl, and costs more than it saves on one model.
        "force_layout_optimization": True,  # Its own rule is cuDNN's, and gives up on dynamic shapes.
        "conv_1x1_as_mm": True,  # Otherwise one candidate is a kernel of libtorch, which the runtime lacks.
        "always_keep_tensor_constants": True,  # Otherwise a short bias is rebuilt by a launch on every call.
    }
    is_tf32 = precision is Precision.TF32
    builder = Builder(stock, scratch.make_folder())
    weakref.finalize(builder, scratch.remove, builder.folder)
    build_driver_stub(home, builder.folder)
    environment = {
        "CUDA_HOME": str(home),
        "LIBRARY_PATH": os.pathsep.join(filter(None, (str(builder.folder), os.environ.get("LIBRARY_PATH")))),
        "TORCH_CUDA_ARCH_LIST": "",  # The runtime would never choose the other architectures' kernels.
        "TRITON_DISABLE_LINE_INFO": "1",  # It holds this machine's paths.
    }
    with ExitStack() as stack:
        for manager in (
            patch.dict(os.environ, environment),
            patch.object(cpp_extension, "CUDA_HOME", str(home)),
            torch._inductor.config.patch(settings),
            # Both ways, since the environment may have turned TF32 on. torch.export rejects the value "ieee".
            _setting(torch.backends.cuda.matmul, "allow_tf32", is_tf32),
            _setting(torch.backends.cudnn, "fp32_precision", "tf32" if is_tf32 else "none"),
            fusing_into_convolutions(),
            patch.object(torch._inductor, "aot_compile", builder),
            without_gpu(absent) if absent else nullcontext(),
        ):
            stack.enter_context(manager)
        stack.callback(torch.cuda.empty_cache)  # The runtime has an allocator of its own.
        yield builder


@contextmanager
def _setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _require_in_runtime(needs: set[str]) -> None:
    """ExecuTorch looks only for missing kernels. Any other missing function would end the process that calls it."""
    if (runtime := package_folder("executorch") / _RUNTIME_LIBRARY).exists():
        lacking = {name for name in needs if name.startswith("aoti_torch_")} - symbols(runtime, defined=True)
        if lacking:
            raise CompilerFaultError(f"ExecuTorch's CUDA runtime has no {', '.join(sorted(lacking))}.")
