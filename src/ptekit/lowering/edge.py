"""Take a program through a target's flow, to the edge dialect and its delegates, and on to ExecuTorch's format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from executorch import exir
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.exir.passes.quantize_io_pass import quantize_input, quantize_output
from torch import fx
from torch.export import ExportedProgram

from ptekit.errors import PtekitError
from ptekit.integer_io import IntegerIo
from ptekit.lowering.caches import add_caches
from ptekit.nodes import is_conversion, operator_name, origin, restore_origins
from ptekit.targets.flow import Flow, Lowering, LowerOptions, VanishingAxes
from ptekit.upstream.exir import lift_constants, pythons_remainders
from ptekit.upstream.segments import sharing_constants
from ptekit.upstream.vanishing import emitting_vanishing_axes


def to_edge_and_lower(flows: Mapping[str, Flow], options: LowerOptions) -> Lowering:
    for flow in flows.values():
        restore_origins(flow.program.graph)
        if not flow.makes_integer_io:
            _cut_conversions(flow.program, options.integer_io)
    first = next(iter(flows.values()))
    edge = exir.to_edge_transform_and_lower(
        {name: flow.program for name, flow in flows.items()},
        transform_passes=first.passes,
        partitioner={name: [_Withholding(flow, options.on_cpu)] for name, flow in flows.items() if flow.partitioner},
        constant_methods={**options.constant_methods, **options.integer_io.constant_methods()},
        compile_config=options.edge_config or first.edge_config,
        generate_etrecord=options.etrecord,
    )
    return first.finish(edge)


def partition(flow: Flow, edge: exir.EdgeProgramManager) -> Lowering:
    """The same for a program that is already in the edge dialect."""
    edge = edge.transform(flow.passes) if flow.passes else edge
    lift_constants(edge.exported_program())
    return flow.finish(edge.to_backend(flow.partitioner) if flow.partitioner else edge)


def programs_of(edge: exir.EdgeProgramManager) -> list[ExportedProgram]:
    return [edge.exported_program(name) for name in sorted(edge.methods)]


def partitions_of(edge: exir.EdgeProgramManager) -> list[Any]:
    """List the delegates, by the name of their method and then in the order of its graph."""
    return [part for program in programs_of(edge) for part in get_lowered_backend_modules(program.graph_module)]


def to_executorch(
    edge: exir.EdgeProgramManager, *, inline_delegates: bool, vanishing: Mapping[str, VanishingAxes] = {}
) -> exir.ExecutorchProgramManager:
    # By default a buffer that the model updates starts out uninitialized.
    programs = programs_of(edge)
    has_state = any(program.graph_signature.buffers_to_mutate for program in programs)
    passes = [pythons_remainders, *([InitializedMutableBufferPass([""])] if has_state else [])]
    has_caches = add_caches(programs)
    # Methods may share one arena for their activations, so their state needs another.
    planning = MemoryPlanningPass(share_mutable_buffers=len(programs) > 1 and (has_state or has_caches))
    config = exir.ExecutorchBackendConfig(
        passes=passes, memory_planning_pass=planning, extract_delegate_segments=not inline_delegates
    )
    with emitting_vanishing_axes(vanishing), sharing_constants():
        return edge.to_executorch(config)


def _cut_conversions(program: ExportedProgram, integer_io: IntegerIo) -> None:
    for index in integer_io.inputs:
        quantize_input(program, index)
    for index in integer_io.outputs:
        position = len(program.graph_signature.output_specs) - len(program.graph_signature.user_outputs) + index
        quantize_output(program, position)
        spec = program.graph_signature.output_specs[position]
        spec.arg = replace(spec.arg, name=program.graph.output_node().args[0][position].name)
    if integer_io:
        program.graph_module.recompile()


class _Withholding(Partitioner):  # type: ignore[misc]
    """The vendor's partitioner, but for the operations that stay on the CPU."""

    def __init__(self, flow: Flow, on_cpu: Mapping[int, str]) -> None:
        super().__init__()
        self._stock: Any = flow.partitioner
        self._withhold, self._on_cpu = flow.withhold, on_cpu

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return self._stock.transform_for_pre_decomposition(exported_program)  # type: ignore[no-any-return]

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[fx.Node], bool] | None]:
        whole, is_taken = self._stock.ops_to_not_decompose(ep)
        if not self._on_cpu:
            return whole, is_taken
        # The CPU has kernels for the parts of `linear`, but not for the whole.
        return whole, lambda node: origin(node) not in self._on_cpu and (is_taken is None or is_taken(node))

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        restore_origins(exported_program.graph)
        kept = [node for node in exported_program.graph.nodes if origin(node) in self._on_cpu]
        self._withhold([*kept, *_conversions_among(exported_program.graph, set(kept))])
        result = self._stock.partition(exported_program)
        if taken := [node for node in kept if "delegation_tag" in node.meta]:
            raise PtekitError(f"its partitioner will not leave {operator_name(taken[0])} on the CPU.")
        return result


def _conversions_among(graph: fx.Graph, kept: set[fx.Node]) -> list[fx.Node]:
    """Find the conversions that serve only operations on the CPU. Alone they would make partitions with no work."""

    def ends(node: fx.Node, step: Callable[[fx.Node], Any]) -> set[fx.Node]:
        return {end for other in step(node) for end in (ends(other, step) if is_conversion(other) else [other])}

    def serves_only_kept(node: fx.Node) -> bool:
        neighbours = ends(node, lambda x: x.users) | ends(node, lambda x: x.all_input_nodes)
        return kept.issuperset(other for other in neighbours if other.op == "call_function")

    return [node for node in graph.nodes if kept and is_conversion(node) and serves_only_kept(node)]
