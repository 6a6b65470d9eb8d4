"""Write every convolution in a form that a GPU's tiled kernels have and are good at: dense, in two or three dimensions.

They have no dilation. And they multiply tiles of at least 16 channels by 16, of which a depthwise layer fills one and a
picture three.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ptekit.rewrites.editing import replace_with, value_of
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

_TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
_KINDS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, *_TRANSPOSED)
# Each tap of a depthwise layer adds a few nodes to the graph.
MOST_DEPTHWISE_TAPS = 49
_TILE_CHANNELS = 16


def dense_convolution(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if (kind := getattr(node.target, "overloadpacket", None)) not in _KINDS:
            continue
        own = {"transposed": kind in _TRANSPOSED, "output_padding": [0], **named_arguments(node)}
        weight = value_of(own["weight"])
        settings = [own[name] for name in ("stride", "padding", "dilation", "output_padding")]
        if fx.map_arg(settings, lambda _: None) != settings or not all(isinstance(x, int) for x in weight.shape):
            continue  # They are computed as the model runs.
        is_plain = node.target in (aten.conv2d.default, aten.conv3d.default) and set(own["dilation"]) == {1}
        is_thin = _is_thin(value_of(own["input"]), weight, own["stride"], own["groups"])
        if not is_plain or is_thin or _is_depthwise(weight, own["groups"]):
            replace_with(node, _convolve, own)


def _is_depthwise(weight: Tensor, groups: int) -> bool:
    return 1 < groups == len(weight) and weight.shape[1] == 1 and math.prod(weight.shape[2:]) <= MOST_DEPTHWISE_TAPS


def _is_thin(x: Tensor, weight: Tensor, stride: Sequence[int], groups: int) -> bool:
    """Whether it has too few channels for a tile, and a stride that can make more. That takes sizes that are fixed."""
    kernel = weight.shape[2:]
    is_fixed = all(isinstance(size, int) for size in x.shape[-len(kernel) :])
    skips_nothing = all(step <= size for step, size in zip(itertools.cycle(stride), kernel))
    return (
        groups == 1 and weight.shape[1] < _TILE_CHANNELS and max(stride, default=1) > 1 and skips_nothing and is_fixed
    )


def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool, **given: Any
) -> Tensor:
    if input.ndim < weight.ndim:
        return _convolve(input.unsqueeze(0), weight, bias, groups, transposed, **given).squeeze(0)
    kernel = weight.shape[2:]

    def per_axis(values: Sequence[int]) -> list[int]:
        return list(values) * (len(kernel) // len(values))

    stride, dilation = per_axis(given["stride"]), per_axis(given["dilation"])
    reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    if isinstance(padding := given["padding"], str):
        margins = [(span // 2, span - span // 2) if padding == "same" else (0, 0) for span in reach]
    else:
        margins = [(size, size) for size in per_axis(padding)]
    if transposed:
        # That is a convolution with the mirrored kernel, over the input with zeros between its elements.
        extra = per_axis(given["output_padding"])
        margins = [(span - own, span - own + more) for span, (own, _), more in zip(reach, margins, extra, strict=True)]
        input, stride = _spread(input, stride), [1] * len(kernel)
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
    if _is_depthwise(weight, groups):
        return _weighted_sum(_taps(_padded(input, margins), kernel, stride, dilation), weight, bias)
    if any(span >= size for span, size in zip(reach, kernel, strict=True)):
        return _over_taps(_taps(_padded(input, margins), kernel, stride, dilation), weight, bias, groups)
    if _is_thin(input, weight, stride, groups):
        return _over_blocks(input, weight, bias, stride, margins)
    if all(before == after >= 0 for before, after in margins):
        return _dense(input, weight, bias, stride, [before for before, _ in margins], groups)
    return _dense(_padded(input, margins), weight, bias, stride, [0] * len(kernel), groups)


def _dense(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], groups: int
) -> Tensor:
    if len(stride) == 1:
        return _dense(x.unsqueeze(2), weight.unsqueeze(2), bias, [1, *stride], [0, *padding], groups).squeeze(2)
    return (torch.conv2d if len(stride) == 2 else torch.conv3d)(x, weight, bias, stride, padding, 1, groups)


def _spread(x: Tensor, stride: Sequence[int]) -> Tensor:
    for axis, step in enumerate(stride, 2):
        if step > 1:
            after = [0, 0] * (x.ndim - axis - 1) + [0, step - 1]
            x = functional.pad(x.unsqueeze(axis + 1), after).flatten(axis, axis + 1)
            x = aten.slice(x, axis, 0, 1 - step)
    return x


def _padded(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """A negative margin crops, after the padding, which it may need."""
    flat = [size for pair in reversed(margins) for size in pair]
    for sizes in ([max(size, 0) for size in flat], [min(size, 0) for size in flat]):
        x = functional.pad(x, sizes) if any(sizes) else x
    return x


def _taps(x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> list[Tensor]:
    """Give, for each position in the kernel, the part of the input that it meets."""
    taps = [x]
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        spans = [(gap * index, -gap * (size - 1 - index) or None) for index in range(size)]
        taps = [aten.slice(tap, axis, start, end, step) for tap, (start, end) in itertools.product(taps, spans)]
    return taps


def _weighted_sum(taps: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """A compiler fuses all of this into one kernel."""
    shape = (-1, *[1] * (weight.ndim - 2))
    factors = weight.flatten(1)
    terms = [tap * factors[:, index].reshape(shape) for index, tap in enumerate(taps)]
    return reduce(torch.add, terms if bias is None else [*terms, bias.reshape(shape)])


def _over_taps(taps: Sequence[Tensor], weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Lay the taps side by side as channels, and mix those. That takes no more multiplications than before."""
    by_group = [tap.movedim(1, -1).unflatten(-1, (groups, -1)) for tap in taps]
    channels = torch.cat(by_group, -1).flatten(-2).movedim(-1, 1)
    axes = weight.ndim - 2
    mixer = weight.flatten(2).transpose(1, 2).reshape(len(weight), -1, *[1] * axes)
    return _dense(channels, mixer, bias, [1] * axes, [0] * axes, groups)


def _over_blocks(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], margins: Sequence[tuple[int, int]]
) -> Tensor:
    """Make each stride's block of pixels one pixel of more channels. Patches that do not overlap become a product."""
    whole_blocks, kernel_margins = [], []
    for size, span, step, (before, after) in zip(x.shape[2:], weight.shape[2:], stride, margins, strict=True):
        extra = -span % step
        whole_blocks.append((before, after + extra - (size + before + after - span) % step))
        kernel_margins.append((0, extra))
    x, weight = _blocks(_padded(x, whole_blocks), stride), _blocks(_padded(weight, kernel_margins), stride)
    return _dense(x, weight, bias, [1] * len(stride), [0] * len(stride), 1)


def _blocks(x: Tensor, stride: Sequence[int]) -> Tensor:
    split = [part for size, step in zip(x.shape[2:], stride, strict=True) for part in (size // step, step)]
    x = x.reshape(*x.shape[:2], *split)
    x = x.permute(0, *range(2, x.ndim, 2), 1, *range(3, x.ndim, 2)).flatten(1 + len(stride))
    return _padded(x, [(0, -x.shape[-1] % _TILE_CHANNELS)]).movedim(-1, 1)
