"""Replace chosen operations by simpler ones, where torch knows how."""

from __future__ import annotations

from collections.abc import Collection

from ptekit.errors import explained
from ptekit.graph import Graph
from ptekit.nodes import operator_name, origin
from ptekit.rewrites.editing import inline
from ptekit.upstream.decompositions import simplified
from ptekit.upstream.torch_internals import is_aten


def decompose(graph: Graph, origins: Collection[int]) -> Graph:
    if not origins:
        return graph
    graph = graph.fork()
    for node in list(graph.module.graph.nodes):
        if origin(node) in origins and is_aten(node):
            with explained(f"{operator_name(node)} cannot be decomposed", "Take it out of the plan's decompose."):
                inline(node, simplified)
    graph.module.graph.eliminate_dead_code()
    return graph.fork()
