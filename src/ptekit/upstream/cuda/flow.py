"""Lower through CudaPartitioner, with or without a GPU."""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from executorch.backends.cuda.cuda_backend import CudaBackend
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from ptekit.lowering.edge import partitions_of
from ptekit.targets.cuda.architectures import Architecture
from ptekit.targets.cuda.saved import GRAPH_SPEC, HOST_SPEC
from ptekit.targets.flow import Flow, Lowering, LowerOptions
from ptekit.upstream.cuda.building import Builder, building
from ptekit.upstream.cuda.guards import watch_guards
from ptekit.upstream.cuda.partitioning import SelectivePartitioner, separate_sizes


@contextmanager
def cuda_flow(program: ExportedProgram, options: LowerOptions, absent: Architecture | None) -> Iterator[Flow]:
    """`absent` is the GPU to compile for, if it is not at hand."""
    specs = [
        CudaBackend.generate_method_name_compile_spec(options.method),
        CompileSpec(GRAPH_SPEC, b"ON" if _is_replayable(program) and not options.on_cpu else b"OFF"),
        CompileSpec(HOST_SPEC, platform.machine().encode()),
    ]
    partitioner = SelectivePartitioner(options.merged_specs(specs))
    passes = [separate_sizes] if options.on_cpu else None
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    require_kept = watch_guards(program, options.dynamic_axes.get(options.method, ()))
    with building(options.precision, absent) as builder:
        yield Flow(program, partitioner, partitioner.withhold, passes, config, partial(_finish, builder, absent))
    require_kept()


def name_weights_by_content(program: ExportedProgram) -> None:
    """Methods share a weight on the GPU if it has the same name in each, and fail to compile if its values differ."""
    names: dict[str, str] = {}
    for store in (program.state_dict, program.constants):
        for name in list(store):
            weight = store.pop(name)
            digest = hashlib.sha256(f"{weight.dtype}{weight.shape}".encode())
            digest.update(weight.detach().reshape(-1).view(torch.uint8).numpy())
            names[name] = f"weight_{digest.hexdigest()[:16]}"
            while names[name] in program.state_dict or names[name] in program.constants:
                names[name] += "_"
            store[names[name]] = weight
    for spec in program.graph_signature.input_specs:
        spec.target = names.get(spec.target or "", spec.target)


def _is_replayable(program: ExportedProgram) -> bool:
    """A CUDA graph repeats the same launches, so no size or branch may vary from call to call."""
    for node in program.graph.nodes:
        value = node.meta.get("val")
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        if node.op == "get_attr" or any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in sizes):
            return False
    return True


def _finish(builder: Builder, absent: Architecture | None, edge: EdgeProgramManager) -> Lowering:
    dumps: dict[str, bytes] = {}
    replayable = []
    for index, part in enumerate(partitions_of(edge)):
        build = next(
            x for x in builder.builds if hashlib.sha256(x.library).hexdigest().encode() in part.processed_bytes
        )
        dumps |= {f".delegate{index}.so": build.library, f".delegate{index}.cpp": build.source}
        specs = {spec.key: spec.value.decode(errors="replace") for spec in part.compile_specs}
        replayable += [specs["method_name"]] if specs[GRAPH_SPEC] == "ON" else []
    notes = [builder.requirements()]
    if absent:
        notes.append(f"There is no sm_{absent.sm} GPU here, so the kernels were chosen by rule and not by timing.")
    if replayable:
        notes.append(
            f"To replay a CUDA graph, as ptekit does, set CudaBackend's option enable_cuda_graph_for_method to "
            f"{','.join(dict.fromkeys(replayable))!r} before loading."
        )
    return Lowering(edge, intermediates=dumps, notes=tuple(notes), keeps_alive=builder)
