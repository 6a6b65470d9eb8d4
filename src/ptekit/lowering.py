"""Hand a graph to its target's compiler, in the worker, and get back the bytes of the program."""

from __future__ import annotations

import io
import operator
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ptekit.capture.graph import Graph
from ptekit.capture.names import module_path, operator_name
from ptekit.errors import PtekitError, explained
from ptekit.report import CpuOperator, Delegation
from ptekit.targets.base import Lowering, LowerOptions, Target
from ptekit.tensors import tensors_in
from ptekit.upstream.runtime import stock_runtime
from ptekit.worker import shared_worker

if TYPE_CHECKING:
    from executorch.exir import ExecutorchProgramManager


@dataclass(frozen=True)
class Lowered:
    pte: bytes
    delegation: Delegation


def lower(graph: Graph, target: Target, options: LowerOptions) -> Lowered:
    archive = io.BytesIO()
    with explained("the graph cannot be serialized for the compiler"):
        program = graph.export()
        program.example_inputs = None
        torch.export.save(program, archive)
    work = f"lowering for {target}"
    return shared_worker().call(work, _lower_in_worker, archive.getvalue(), bool(graph.state), target, options)


def _lower_in_worker(archive: bytes, has_state: bool, target: Target, options: LowerOptions) -> Lowered:
    target.start()
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    lowering = target.lower(torch.export.load(io.BytesIO(archive)), options)
    delegation = _delegation(lowering)
    if target.is_accelerator and not delegation.partitions:
        reasons = "; ".join(f"{op.operator}: {op.reason}" for op in delegation.on_cpu[:3])
        raise PtekitError(f"it takes none of the operations ({reasons}). Use another precision, or a CPU target.")
    # By default a buffer that the model updates starts out uninitialized.
    passes = [InitializedMutableBufferPass([""])] if has_state else []
    program = lowering.edge.to_executorch(ExecutorchBackendConfig(passes=passes))
    _require_kernels(program)
    return Lowered(program.buffer, delegation)


def _require_kernels(program: ExecutorchProgramManager) -> None:
    available = stock_runtime().operator_registry.operator_names
    for plan in program.executorch_program.execution_plan:
        for kernel in plan.operators:
            if f"{kernel.name}.{kernel.overload}".rstrip(".") not in available:
                raise PtekitError(f"ExecuTorch's runtime has no kernel for {kernel.name}. Use other operators there.")


def _delegation(lowering: Lowering) -> Delegation:
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    module = lowering.edge.exported_program().graph_module
    partitions = get_lowered_backend_modules(module)
    inside = [node for partition in partitions for node in _operations(partition.original_module.graph)]
    outside = _operations(module.graph)
    places = {operator_name(node): module_path(node) for node in reversed(outside)}
    fallback = "the delegate has no such operator" if partitions or lowering.refusals else "nothing is delegated"
    return Delegation(
        partitions=len(partitions),
        # Inside a delegate, quantize and dequantize only mark types.
        delegated=sum(not operator_name(node).startswith("quantized_decomposed::") for node in inside),
        on_cpu=tuple(
            CpuOperator(operator=name, count=count, first_in=places[name], reason=lowering.refusals.get(name, fallback))
            for name, count in Counter(map(operator_name, outside)).most_common()
        ),
    )


def _operations(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """List the nodes that compute tensors."""
    return [
        node
        for node in graph.nodes
        if node.op == "call_function"
        and node.target is not operator.getitem
        and operator_name(node) != "executorch_call_delegate"
        and tensors_in(node.meta.get("val"))
    ]
