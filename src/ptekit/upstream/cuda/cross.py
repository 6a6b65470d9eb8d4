"""Let CudaBackend compile for a GPU that is not there.

`torch.cuda.is_available()` stays False on purpose: that is what keeps fake tensors from opening the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from executorch.backends.cuda.cuda_backend import CudaBackend
from torch import fx, nn
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config as inductor
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.triton_helpers import skip_gpu_driver_setup
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import clear_caches
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel

from ptekit.errors import PtekitError
from ptekit.targets.cuda.architectures import Architecture
from ptekit.upstream.cuda.tiles import TilesByRule, by_preference

_CUDA = torch.device("cuda", 0)
_WARP = 32
_SETTINGS = {
    "deterministic": True,  # Time nothing.
    "shape_padding": False,  # Deciding whether to pad a product allocates on the device.
    "joint_graph_constant_folding": False,  # So does folding ones(), zeros() and full().
    "compile_threads": 1,  # Other processes would not see the patches.
}


@contextmanager
def without_gpu(gpu: Architecture) -> Iterator[None]:
    if torch.cuda.is_available():
        raise PtekitError(f"this process sees a GPU that is not sm_{gpu.sm}. Hide it with CUDA_VISIBLE_DEVICES=''.")
    properties = SimpleNamespace(
        name=f"sm_{gpu.sm}",
        major=gpu.sm // 10,
        minor=gpu.sm % 10,
        warp_size=_WARP,
        multi_processor_count=gpu.multiprocessors,
        regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=gpu.threads,
        shared_memory_per_block_optin=gpu.shared_kb << 10,
    )
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", gpu.sm, _WARP))
    with ExitStack() as stack:
        for manager in (
            inductor.patch(_SETTINGS | {"cuda.arch": str(gpu.sm)}),
            V.set_choices_handler(TilesByRule(gpu)),
            skip_gpu_driver_setup(),
            # Inductor reads the device's limits from three places.
            *(
                patch.object(owner, "get_device_properties", lambda device=None: properties)
                for owner in (torch.cuda, CudaInterface, CudaInterface.Worker)
            ),
            # Otherwise it generates no GPU kernels, or none in bfloat16.
            patch.object(CudaInterface, "is_available", lambda: True),
            patch.object(CudaInterface, "is_bf16_supported", lambda including_emulation=True: gpu.sm >= 80),
            # Triton's own driver needs libcuda, and compiling asks it only for the target.
            patch.object(triton.runtime.driver, "_active", driver),
            # Making a launcher, which holds the arguments to package, would load the kernel.
            patch.object(CompiledKernel, "_init_handles", lambda self: None),
            # These three compile every configuration, launch each, and copy the weights to the device.
            patch.object(CachingAutotuner, "precompile", lambda kernel, **_: _compile_one(kernel, gpu)),
            patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", _define_kernels),
            patch.object(CudaBackend, "move_program_to_device", _relabel),
        ):
            stack.enter_context(manager)
        stack.callback(clear_caches)
        yield


def _compile_one(kernel: Any, gpu: Architecture) -> None:
    for config in by_preference(kernel.configs):
        launcher = kernel._precompile_config(config).make_launcher()
        if launcher.shared <= gpu.shared_kb << 10:  # Loading the kernel would have checked this.
            kernel.save_gpu_kernel(stream=0, launcher=launcher)
            return
    raise RuntimeError(f"{kernel.fn.__name__} needs more shared memory than sm_{gpu.sm} has")


def _define_kernels(wrapper: Any) -> None:
    """Run the half of Inductor's tuning script that compiles kernels, and not the half that launches them."""
    exec(wrapper.kernel_autotune_defs.getvalue(), {})


class _HostWeight(torch.Tensor):
    """Tells Python that it is on the GPU, while its bytes stay in host memory to be written out."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return _CUDA

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mode = torch._guards.active_fake_mode()
        if mode is None or not isinstance(func, torch._ops.OperatorBase):
            return super().__torch_function__(func, types, args, kwargs)
        # Fake mode refuses subclasses that it does not know.
        args, kwargs = tree_map_only(cls, partial(mode.from_tensor, static_shapes=True), (args, kwargs or {}))
        return func(*args, **kwargs)


def _relabel(program: ExportedProgram, *_: object) -> ExportedProgram:
    """Make the weights, fake tensors and device arguments say cuda, without moving any data."""
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.CONSTANT_TENSOR:  # Tracing would lose the label on a constant, but not on a buffer.
            spec.kind, spec.persistent = InputKind.BUFFER, False
    stores: tuple[dict[str, Any], ...] = (program.state_dict, program.constants)
    for store in stores:
        for name, value in store.items():
            weight = value.detach().as_subclass(_HostWeight)
            store[name] = nn.Parameter(weight, requires_grad=False) if isinstance(value, nn.Parameter) else weight
    to_cuda = partial(torch.ops.aten._to_copy.default, device=_CUDA)  # Tensor.to() would start the driver.
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                if "device" in node.kwargs:
                    node.update_kwarg("device", _CUDA)
                node.meta["val"] = tree_map_only(FakeTensor, to_cuda, node.meta.get("val"))
            module.recompile()
    return program
