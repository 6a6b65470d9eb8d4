"""Fold batch normalization into the convolution or linear layer before it, while the weights are still exact."""

from __future__ import annotations

import torch
from torch import fx

from ptekit.rewrites.editing import add_constant, constant_value, value_of
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)


def fold_batch_norm(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target in _NORMS:
            _fold(module, node)


def _fold(module: fx.GraphModule, node: fx.Node) -> None:
    norm = named_arguments(node)
    layer = norm["input"]
    results = [node] if node.target is aten.batch_norm.default else list(node.users)
    if norm.get("training") or len(layer.users) > 1 or any(r is not node and r.args[1] != 0 for r in results):
        return
    if getattr(layer.target, "overloadpacket", None) not in (*_CONVOLUTIONS, aten.linear):
        return
    own = named_arguments(layer)
    # The normalized axis is 1, which holds the layer's channels only when the ranks agree.
    if value_of(layer).ndim != value_of(own["weight"]).ndim:
        return
    sources = [own["weight"], own["bias"], *(norm[name] for name in ("weight", "bias", "running_mean", "running_var"))]
    if any(source is not None and constant_value(module, source) is None for source in sources):
        return
    if len(own["weight"].users) > 1:
        return  # Each use of a shared weight would get its own copy.
    weight, bias, gain, shift, mean, variance = (constant_value(module, source) for source in sources)
    assert weight is not None and mean is not None and variance is not None
    scale = (variance.double() + norm["eps"]).rsqrt() * (1 if gain is None else gain)
    new_bias = ((0 if bias is None else bias) - mean.double()) * scale + (0 if shift is None else shift)
    new_weight = weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    folded = [add_constant(module, x.to(weight.dtype), layer) for x in (new_weight, new_bias)]
    layer.args = (layer.args[0], *folded, *layer.args[3:])
    for result in results:
        result.replace_all_uses_with(layer)
