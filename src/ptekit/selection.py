"""Find the operations that the user names, by pattern or in a plan."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import fx

from ptekit.capture.names import node_refs
from ptekit.errors import PtekitError, did_you_mean
from ptekit.graph import Graph
from ptekit.nodes import is_conversion, is_operation, mark_origins, module_path, operator_name, source_place
from ptekit.plan import KeptNode, NodeRef
from ptekit.upstream.decompositions import core_parts
from ptekit.upstream.torch_internals import is_pure_aten

# As `aten::conv2d`, `aten::add.Tensor` or `torch.ops.aten.add.Tensor`.
_OPERATOR = re.compile(r"(?:torch\.ops\.)?(aten)\.([^.]+)(?:\.\w+)?|(\w+)::([^.]+)(?:\.\w+)?")


class Operations:
    """The operations of all methods, numbered by their origin marks."""

    def __init__(self, graphs: Mapping[str, Graph]) -> None:
        self.nodes = mark_origins(*(graph.module.graph for graph in graphs.values()))
        refs = {
            node: ref for name, graph in graphs.items() for ref, node in node_refs(graph.module.graph, name).items()
        }
        self.refs = [refs[node] for node in self.nodes]

    def numbers(self, refs: Iterable[NodeRef]) -> list[int]:
        numbers = {ref: number for number, ref in enumerate(self.refs)}
        for ref in (refs := [ref.ref if isinstance(ref, KeptNode) else ref for ref in refs]):
            if ref not in numbers:
                nearest = did_you_mean(str(ref), map(str, numbers))
                raise PtekitError(f"the plan names {ref}, but the model has no such operation. {nearest}")
        return [numbers[ref] for ref in refs]

    def sources(self, numbers: Iterable[int]) -> dict[NodeRef, str | None]:
        return {self.refs[number]: source_place(self.nodes[number]) for number in numbers}

    def matching(self, patterns: Sequence[str], captured: Iterable[Graph]) -> list[NodeRef]:
        """`captured` has the graphs before the rewrites, to tell a misspelt name from one that they removed."""
        chosen: set[fx.Node] = set()
        before = [node for graph in captured for node in graph.module.graph.nodes]
        for pattern in patterns:
            chosen.update(_matches(pattern, self.nodes) or _refuse(pattern, self.nodes, before))
        return [ref for ref, node in zip(self.refs, self.nodes, strict=True) if node in chosen]


def _matches(pattern: str, nodes: Sequence[fx.Node]) -> list[fx.Node]:
    if not (parts := _OPERATOR.fullmatch(pattern)):
        return [node for node in nodes if any(fnmatchcase(path, pattern) for path in _enclosing_paths(node))]
    wanted = _plain("::".join(filter(None, parts.groups())))
    return [node for node in nodes if any(fnmatchcase(_plain(name), wanted) for name in _operator_names(node))]


def _refuse(pattern: str, nodes: Sequence[fx.Node], captured: Sequence[fx.Node]) -> list[fx.Node]:
    if _matches(pattern, [node for node in captured if is_operation(node) and not is_conversion(node)]):
        raise PtekitError(
            f"--keep-on-cpu {pattern} matches only what was folded into another layer, or removed. Name that layer."
        )
    names = {name for node in nodes for name in (operator_name(node), *_enclosing_paths(node))}
    raise PtekitError(f"--keep-on-cpu {pattern} matches no operator or module. {did_you_mean(pattern, sorted(names))}")


def _enclosing_paths(node: fx.Node) -> list[str]:
    parts = module_path(node).split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _plain(name: str) -> str:
    """Make one name of an operator's in-place, internal and copying forms."""
    name = re.sub(r"::_?(native_)?", "::", name.lower())
    return re.sub(r"(_|_copy|_legit\w*)$", "", name)


def _operator_names(node: fx.Node) -> set[str]:
    """Give its own name, and the one that it has after lowering: `conv2d` is also `convolution`."""
    names = {operator_name(node), node.meta.get("stands_for", "")}
    if is_pure_aten(node):
        if "core_operators" not in node.meta:
            node.meta["core_operators"] = _core_operators(node)
        names |= node.meta["core_operators"]
    return names


def _core_operators(node: fx.Node) -> set[str]:
    """Not all parts, or `aten::mul` would also match hardswish and attention."""
    parts = list(filter(is_operation, core_parts(node)))
    main = {operator_name(part) for part in parts if not getattr(part.target, "is_view", False)} or set(
        map(operator_name, parts)
    )
    return main if len(main) == 1 else set()
