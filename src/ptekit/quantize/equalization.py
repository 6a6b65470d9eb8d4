"""Bring channels that must share one scale to similar ranges, by moving a factor into the weights on either side."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ptekit.errors import explained
from ptekit.graph import Graph
from ptekit.isolation import borrowed
from ptekit.quantize.channels import by_channel
from ptekit.rewrites.editing import constant_value, owned_constant, scale_argument
from ptekit.tensors import Tensors, fresh_copies
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default)
# The arguments that have a value for each channel of the result.
_NORM_GAINS = {aten.layer_norm.default: (2, 3), aten.rms_norm.default: (2,), aten.mul.Tensor: (0, 1)}
# A channel is raised to half of the widest, since one that seldom fires reaches further on other data.
_SHARE, _MOST_GAIN = 0.5, 1024


def equalize(graph: Graph, samples: Iterable[Tensors]) -> Graph:
    """All factors are powers of two, which change no digit of the float results."""
    graph = graph.fork()
    module = graph.module
    pairs = {second: first for second in module.graph.nodes if (first := _before_depthwise(module, second))}
    norms = {node: gains for node in module.graph.nodes if (gains := gains_before_linears(module, node))}
    if not pairs and not norms:
        return graph
    reaches = _Reaches(module, [*pairs, *(next(iter(norm.users)) for norm in norms)])
    with borrowed(module), explained("the model does not run on a sample of the data"):
        for inputs in samples:
            reaches.run(*fresh_copies(inputs))
    for second, first in pairs.items():
        _raise_quiet_channels(first, second, reaches.by_layer[second])
    for norm, positions in norms.items():
        _smooth_outliers(module, norm, positions, reaches.by_layer[next(iter(norm.users))])
    module.graph.eliminate_dead_code()
    return graph.fork()


def _raise_quiet_channels(first: fx.Node, second: fx.Node, reach: Tensor) -> None:
    """Both layers have a scale for each of these channels, so it costs them nothing."""
    gains = torch.where(reach > 0, _SHARE * reach.max() / reach, 1).nan_to_num(1, 1).clamp(1, _MOST_GAIN)
    gains = gains.log2().floor().exp2()
    for layer, position, factors in ((first, 1, gains), (first, 2, gains), (second, 1, 1 / gains)):
        scale_argument(layer, position, factors, axis=0)


def _smooth_outliers(module: fx.GraphModule, norm: fx.Node, positions: Sequence[int], reach: Tensor) -> None:
    """The weights' columns share a scale too, so the two sides meet halfway (SmoothQuant)."""
    columns = torch.cat([constant_value(module, layer.args[1]) for layer in norm.users]).abs().amax(0)  # type: ignore[misc]
    exponents = (columns.float() / reach).log2().nan_to_num(torch.nan, torch.nan, torch.nan) / 2
    gains = (exponents - exponents.nanmedian()).nan_to_num(0).round().exp2().clamp(1 / _MOST_GAIN, _MOST_GAIN)
    for position in positions:
        scale_argument(norm, position, gains, axis=-1)
    for layer in list(norm.users):
        scale_argument(layer, 1, 1 / gains, axis=1)


def _before_depthwise(module: fx.GraphModule, second: fx.Node) -> fx.Node | None:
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


def gains_before_linears(module: fx.GraphModule, node: fx.Node) -> Sequence[int]:
    """Give the positions of a norm's weight and bias, if only linear layers read its result."""
    if node.target not in _NORM_GAINS or not node.users:
        return ()
    if not all(x.target is aten.linear.default and x.args[0] is node and _owns_weights(module, x) for x in node.users):
        return ()
    given = [at for at in _NORM_GAINS[node.target] if at < len(node.args) and node.args[at] is not None]
    values = {at: owned_constant(module, node.args[at]) for at in given}
    form = node.meta["val"].dtype, node.meta["val"].shape[-1:]
    owned = [at for at, x in values.items() if x is not None and (x.dtype, x.shape) == form]
    if node.target is aten.mul.Tensor:
        return owned[:1]
    return owned if owned == given and _NORM_GAINS[node.target][0] in owned else ()


def _owns_weights(module: fx.GraphModule, layer: fx.Node) -> bool:
    has_rows = layer.args[1].meta["val"].ndim > 1  # type: ignore[union-attr]
    return has_rows and all(owned_constant(module, x) is not None for x in layer.args[1:3] if x is not None)


class _Reaches(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, layers: Iterable[fx.Node]) -> None:
        super().__init__(module)
        self.by_layer: dict[fx.Node, Tensor] = dict.fromkeys(layers, torch.zeros(()))

    def run_node(self, n: fx.Node) -> Any:
        if n in self.by_layer and (x := self.fetch_args_kwargs_from_env(n)[0][0]).numel():
            self.by_layer[n] = torch.maximum(self.by_layer[n], by_channel(n, x).abs().amax(1))
        return super().run_node(n)
