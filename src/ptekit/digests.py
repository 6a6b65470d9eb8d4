"""Digests of graphs and tensors, by which work that was done before is recognised."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, fx

from ptekit.graph import Graph
from ptekit.nodes import PROVENANCE
from ptekit.tensors import raw_bytes


def digest(parts: Iterable[Any]) -> str:
    """What is not a tensor counts by its `repr`."""
    own = hashlib.sha256()
    for part in parts:
        contents: list[Any] = [repr((part.dtype, part.shape) if isinstance(part, Tensor) else part).encode()]
        contents += [raw_bytes(part)] if isinstance(part, Tensor) else []
        for content in contents:
            own.update(len(content).to_bytes(8))
            own.update(content)
    return own.hexdigest()


def graph_digest(graph: Graph) -> str:
    described = (
        (node.op, node.name, str(node.target), node.args, node.kwargs, [node.meta.get(key) for key in PROVENANCE])
        for node in all_nodes(graph)
    )
    weights = chain.from_iterable(graph.module.state_dict().items())
    return digest(chain(map(str, graph.inputs), [graph.vanishing], described, weights))


def all_nodes(graph: Graph) -> Iterator[fx.Node]:
    """Those inside loops too."""
    return (node for part in graph.module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)
