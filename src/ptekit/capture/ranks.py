"""Find the axes that a `squeeze` takes from the outputs when a dynamic size is 1."""

from __future__ import annotations

from contextlib import suppress

from ptekit.capture.graph import Graph
from ptekit.isolation import running
from ptekit.rewrites.sizes import dynamic_squeezes, fixed_ranks
from ptekit.targets.flow import VanishingAxes
from ptekit.tensors import tiled


def vanishing_axes(graph: Graph) -> VanishingAxes:
    """In PyTorch the graph squeezes as the model does, so compare it with the graph whose ranks are fixed."""
    if not any(dynamic_squeezes(graph.module.graph)):
        return {}
    fixed = graph.fork()
    fixed_ranks(fixed.module)
    found: dict[int, set[int]] = {}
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
