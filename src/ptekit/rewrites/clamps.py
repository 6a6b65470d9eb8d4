"""Join a clamp of a clamp. A delegate that fuses both into the layer before them keeps only the second."""

from __future__ import annotations

import math

import torch
from torch import fx

from ptekit.rewrites.editing import add_call, value_of
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

_FIXED = {aten.relu.default: (0.0, math.inf), aten.relu6.default: (0.0, 6.0)}
_NAMED = (aten.hardtanh.default, aten.clamp.default, aten.clip.default, aten.clamp_min.default, aten.clamp_max.default)


def merge_clamps(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if (outer := _bounds(node)) and (inner := _bounds(source := node.args[0])):
            low, high = (min(max(bound, outer[0]), outer[1]) for bound in inner)
            if low < high:
                operator, bounds = (aten.relu, ()) if (low, high) == (0, math.inf) else (aten.hardtanh, (low, high))
                node.replace_all_uses_with(add_call(node, operator.default, source.args[0], *bounds))


def _bounds(node: fx.Node) -> tuple[float, float] | None:
    if node.target not in (*_FIXED, *_NAMED) or not value_of(node.args[0]).is_floating_point():
        return None
    if node.target in _FIXED:
        return _FIXED[node.target]
    own = named_arguments(node)
    low, high = (own.get(name, own.get(f"{name}_val")) for name in ("min", "max"))
    if isinstance(low, fx.Node) or isinstance(high, fx.Node):
        return None
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return (low, high) if low < high else None
