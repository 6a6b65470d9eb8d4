"""Find the axes that a `squeeze` takes from the outputs when a dynamic size is 1."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import fx

from ptekit.graph import Graph
from ptekit.isolation import running
from ptekit.rewrites.sizes import dynamic_squeezes, fixed_ranks
from ptekit.targets.flow import VanishingAxes
from ptekit.tensors import tiled
from ptekit.upstream.torch_internals import depends_on_values


def vanishing_axes(graph: Graph) -> VanishingAxes:
    """In PyTorch the graph squeezes as the model does, so compare it with the graph whose ranks are fixed."""
    if not any(dynamic_squeezes(graph.module.graph)):
        return {}
    fixed = graph.fork()
    fixed_ranks(fixed.module)
    found = _sized_by_values(graph)
    for setting in graph.smallest_settings():
        inputs = tuple(map(tiled, graph.example, graph.shapes_at(setting)))
        with (
            suppress(Exception),
            running(graph.module) as loose,
            running(fixed.module) as strict,
        ):  # It may reject them.
            for output, (own, whole, traced) in enumerate(
                zip(loose(inputs), strict(inputs), graph.output_values(), strict=True)
            ):
                axes = [i for i, size in enumerate(traced.shape) if not isinstance(size, int) and whole.shape[i] == 1]
                if axes and own.shape == whole.squeeze(axes).shape:
                    found.setdefault(output, set()).update(axes)
    return {output: tuple(sorted(axes)) for output, axes in found.items()}


def _sized_by_values(graph: Graph) -> dict[int, set[int]]:
    """No input is known to make such a size 1, so follow it from the squeeze instead."""
    carried: dict[fx.Node, set[Any]] = {}
    squeezes = {node for node, _ in dynamic_squeezes(graph.module.graph)}
    for node in graph.module.graph.nodes:
        sizes = {x.node.expr for x in getattr(node.meta.get("val"), "shape", ()) if depends_on_values(x)}
        sources = [
            carried[x]
            for x in node.all_input_nodes
            if any(map(depends_on_values, getattr(x.meta.get("val"), "shape", ())))
        ]
        carried[node] = sizes if node in squeezes else sizes.intersection(*sources) if sources else set()
    results: Any = graph.module.graph.output_node().args[0]
    return {
        output: {
            i for i, x in enumerate(node.meta["val"].shape) if depends_on_values(x) and x.node.expr in carried[node]
        }
        for output, node in enumerate(results)
        if carried[node]
    }
