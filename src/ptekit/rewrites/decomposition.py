"""Replace chosen operations by simpler ones, where torch knows how."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import fx

from ptekit.capture.graph import Graph
from ptekit.errors import explained
from ptekit.nodes import operator_name, origin
from ptekit.rewrites.editing import replace_with
from ptekit.upstream.decompositions import simplified
from ptekit.upstream.torch_internals import is_aten, named_arguments


def decompose(graph: Graph, origins: Collection[int]) -> Graph:
    if not origins:
        return graph
    graph = graph.fork()
    for node in list(graph.module.graph.nodes):
        if origin(node) in origins and is_aten(node):
            with explained(f"{operator_name(node)} cannot be decomposed", "Take it out of the plan's decompose."):
                replace_with(node, partial(_call, node), named_arguments(node), refine=simplified)
    graph.module.graph.eliminate_dead_code()
    return graph.fork()


def _call(node: fx.Node, /, **arguments: Any) -> Any:
    assert callable(node.target)
    positional = list(arguments)[: len(node.args)]
    return node.target(*(arguments[name] for name in positional), **{name: arguments[name] for name in node.kwargs})
