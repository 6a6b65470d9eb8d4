"""Where each operation of a lowered program runs, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch import fx
from torch.export import ExportedProgram

from ptekit.lowering.edge import partitions_of, programs_of
from ptekit.nodes import is_conversion, is_operation, is_scale, module_path, operator_name, origin, work
from ptekit.targets.flow import Lowering


def placement(lowering: Lowering, kept: Mapping[int, str]) -> dict[str, Any]:
    """Give the fields of a report's `Delegation`, as plain data that crosses from any interpreter."""
    partitions = partitions_of(lowering.edge)
    inside = [
        node for part in partitions for node in _operations(part.original_module.graph) if not _only_marks_types(node)
    ]
    outside = [node for program in programs_of(lowering.edge) for node in _operations(program.graph)]

    def reason(node: fx.Node) -> str:
        if (number := origin(node)) is not None and number in kept:
            return kept[number]
        if operator_name(node).startswith("ptekit::"):
            return "runs as ExecuTorch's own kernels for language models"
        if is_conversion(node):
            return "converts between integers and floats"
        return lowering.refusal(node) or ("the delegate has no such operator" if partitions else "nothing is delegated")

    groups = [(operator_name(node), reason(node)) for node in outside]
    places = dict(zip(reversed(groups), map(module_path, reversed(outside)), strict=True))
    cpu_work, delegated_work = (sum(map(work, nodes)) for nodes in (outside, inside))
    return {
        "partitions": len(partitions),
        "delegated": len(inside),
        "cpu_work": round(cpu_work / max(cpu_work + delegated_work, 1), 4),
        "on_cpu": [
            {"operator": name, "count": count, "first_in": places[name, why], "reason": why}
            for (name, why), count in Counter(groups).most_common()
        ],
    }


def partition_numbers(lowering: Lowering) -> dict[int, int | None]:
    """Give each operation's partition by its origin mark, or None if any part of it runs on the CPU."""
    graphs: list[tuple[Any, int | None]] = [(x.original_module, n) for n, x in enumerate(partitions_of(lowering.edge))]
    graphs += [(program, None) for program in programs_of(lowering.edge)]
    return {mark: n for own, n in graphs for node in _operations(own.graph) if (mark := origin(node)) is not None}


def origins_by_handle(program: ExportedProgram) -> dict[int, int]:
    graphs = [program.graph, *(x.original_module.graph for x in get_lowered_backend_modules(program.graph_module))]
    marks = ((node.meta.get("debug_handle"), origin(node)) for graph in graphs for node in _operations(graph))
    return {handle: mark for handle, mark in marks if handle is not None and mark is not None}


def _operations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if is_operation(node) and operator_name(node) != "executorch_call_delegate"]


def _only_marks_types(node: fx.Node) -> bool:
    """Inside a delegate, that is all that conversions and casts do, and whatever prepares their scales."""
    return is_conversion(node) or is_scale(node) or operator_name(node) == "aten::to"
