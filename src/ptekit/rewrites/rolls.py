"""Write `roll` as two slices, which delegates take. The stock decomposition gathers by an index, on the CPU."""

from __future__ import annotations

import torch
from torch import fx

from ptekit.rewrites.editing import add_call, depends_on_layout, value_of
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten


def roll_as_slices(module: fx.GraphModule) -> None:
    if depends_on_layout(module):
        return
    for node in module.graph.find_nodes(op="call_function", target=aten.roll.default):
        own = named_arguments(node)
        x, shape = own["self"], value_of(node).shape
        if not shape or not own["dims"] or len(node.all_input_nodes) > 1:
            continue
        if not all(isinstance(size := shape[axis], int) and size for axis in own["dims"]):
            continue
        for shift, axis in zip(own["shifts"], own["dims"], strict=True):
            if cut := -shift % shape[axis]:
                halves = [add_call(node, aten.slice.Tensor, x, axis, *ends) for ends in ((cut, shape[axis]), (0, cut))]
                x = add_call(node, aten.cat.default, halves, axis)
        if x is not own["self"]:
            node.replace_all_uses_with(x)
