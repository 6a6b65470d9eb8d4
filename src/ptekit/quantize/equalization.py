"""Bring the channels between a convolution and a depthwise one to similar ranges, since they must share a scale.

Both layers have a scale for each channel of their weights, so that costs them nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from ptekit.capture.graph import Graph
from ptekit.errors import explained
from ptekit.isolation import borrowed
from ptekit.rewrites.editing import add_constant, constant_value
from ptekit.tensors import Tensors, fresh_copies
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default)
# A channel is raised to half of the widest, since one that seldom fires reaches further on other data.
_SHARE, _MOST_GAIN = 0.5, 1024


def equalize(graph: Graph, samples: Iterable[Tensors]) -> Graph:
    graph = graph.fork()
    pairs = {second: first for second in graph.module.graph.nodes if (first := _partner(graph.module, second))}
    if not pairs:
        return graph
    reaches = _Reaches(graph.module, pairs)
    with borrowed(graph.module), explained("the model does not run on a sample of the data"):
        for inputs in samples:
            reaches.run(*fresh_copies(inputs))
    for second, first in pairs.items():
        reach = reaches.by_layer[second]
        gains = torch.where(reach > 0, _SHARE * reach.max() / reach, 1).nan_to_num(1, 1).clamp(1, _MOST_GAIN)
        gains = gains.log2().floor().exp2()  # Powers of two change no digit of the float results.
        for layer, position, factors in ((first, 1, gains), (first, 2, gains), (second, 1, 1 / gains)):
            if (
                value := constant_value(graph.module, layer.args[position] if position < len(layer.args) else None)
            ) is not None:
                scaled = value * factors.to(value.dtype).reshape(-1, *[1] * (value.ndim - 1))
                layer.update_arg(position, add_constant(graph.module, scaled, layer))
    graph.module.graph.eliminate_dead_code()
    return graph.fork()


def _partner(module: fx.GraphModule, second: fx.Node) -> fx.Node | None:
    """Give the layer that feeds a depthwise convolution alone, directly or through a ReLU."""
    if second.target not in _CONVOLUTIONS or not _owns_weights(module, second):
        return None
    own, between = named_arguments(second), second.all_input_nodes[0]
    first = between.all_input_nodes[0] if between.target is aten.relu.default else between
    is_depthwise = own["groups"] == len(own["weight"].meta["val"]) > 1 and own["weight"].meta["val"].shape[1] == 1
    is_alone = len(first.users) == len(between.users) == 1
    return (
        first if is_depthwise and is_alone and first.target in _CONVOLUTIONS and _owns_weights(module, first) else None
    )


def _owns_weights(module: fx.GraphModule, layer: fx.Node) -> bool:
    return all(constant_value(module, x) is not None and len(x.users) == 1 for x in layer.all_input_nodes[1:])


class _Reaches(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, layers: Iterable[fx.Node]) -> None:
        super().__init__(module)
        self.by_layer: dict[fx.Node, Tensor] = dict.fromkeys(layers, torch.zeros(()))

    def run_node(self, n: fx.Node) -> Any:
        if n in self.by_layer:
            x, weight = self.fetch_args_kwargs_from_env(n)[0][:2]
            reach = x.abs().movedim(1 - weight.ndim, 0).flatten(1).amax(1)
            self.by_layer[n] = torch.maximum(self.by_layer[n], reach)
        return super().run_node(n)
