"""Write a large depthwise convolution as a sum of small ones, since XNNPACK has depthwise kernels only for those."""

from __future__ import annotations

from functools import reduce

import torch
from torch import fx

from ptekit.rewrites.editing import add_call, add_constant, along_both_axes, constant_value
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

MOST_TAPS = 25


def split_depthwise(module: fx.GraphModule) -> None:
    """Each part takes two rows of the kernel, as far from the middle, so that its padding stays even."""
    for node in module.graph.find_nodes(op="call_function", target=aten.conv2d.default):
        own = named_arguments(node)
        if (weight := constant_value(module, own["weight"])) is None:
            continue
        channels, inputs, height, width = weight.shape
        (top, side), dilation = (along_both_axes(own[name]) for name in ("padding", "dilation"))
        if inputs > 1 or not 1 < own["groups"] == channels or height * width <= MOST_TAPS or 2 * width > MOST_TAPS:
            continue
        if height % 2 == 0 or top < height // 2 or dilation != [1, 1]:
            continue
        parts: list[fx.Node] = []
        for reach, step in _row_groups(height // 2, MOST_TAPS // width):
            rows = add_constant(module, weight[:, :, height // 2 - reach : height // 2 + reach + 1 : step], node)
            settings = own["stride"], [top - height // 2 + reach, side], [step, 1], channels
            parts.append(
                add_call(node, aten.conv2d.default, own["input"], rows, None if parts else own["bias"], *settings)
            )
        node.replace_all_uses_with(reduce(lambda a, b, at=node: add_call(at, aten.add.Tensor, a, b), parts))  # type: ignore[misc]


def _row_groups(half: int, most_rows: int) -> list[tuple[int, int]]:
    """Give how far each part reaches from the middle row, and its dilation."""
    middle = (most_rows - 1) // 2
    return [(middle, 1), *((reach, 2 * reach) for reach in range(middle + 1, half + 1))]
