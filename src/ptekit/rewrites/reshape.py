"""Write a reshape's one dynamic size as -1. XNNPACK can infer a size, but cannot be handed one at run time."""

from __future__ import annotations

import torch
from torch import fx

from ptekit.rewrites.editing import value_of

aten = torch.ops.aten


def infer_dynamic_size(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=aten.reshape.default):
        shape = [size if isinstance(size, int) else -1 for size in value_of(node).shape]
        if shape.count(-1) == 1 and 0 not in shape:
            node.args = (node.args[0], shape)
