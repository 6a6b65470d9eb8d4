"""Pooling in three dimensions, and adaptive pooling, one or two axes at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _planes(x: Tensor) -> Tensor:
    """Give the height and width as an image's axes."""
    return x.reshape(-1, x.shape[-3], *x.shape[-2:])


def _columns(planes: Tensor) -> Tensor:
    """Give the depth as an image's height."""
    return planes.flatten(2).unsqueeze(1)


def _split(kernel_size: Sequence[int], stride: Sequence[int], *others: tuple[Sequence[int], int]) -> Any:
    """Give the settings for the planes and those for the columns. Each of `others` has its neutral value."""
    settings = [(kernel_size, 1), (stride or kernel_size, 1), *others]
    full = [(list(values) * (3 // len(values)), neutral) for values, neutral in settings]
    return [values[1:] for values, _ in full], [[values[0], neutral] for values, neutral in full]


def _volume(columns: Tensor, planes: Tensor, x: Tensor) -> Tensor:
    return columns.reshape(*x.shape[:-3], columns.shape[-2], *planes.shape[-2:])


def max_pool3d(x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Tensor:
    across, along = _split(kernel_size, stride, (padding, 0), (dilation, 1))
    planes = aten.max_pool2d(_planes(x), *across, ceil_mode)
    return _volume(aten.max_pool2d(_columns(planes), *along, ceil_mode), planes, x)


def max_pool3d_with_indices(
    x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    across, along = _split(kernel_size, stride, (padding, 0), (dilation, 1))
    planes, in_plane = aten.max_pool2d_with_indices(_planes(x), *across, ceil_mode)
    columns, in_column = aten.max_pool2d_with_indices(_columns(planes), *along, ceil_mode)
    places = in_plane + torch.arange(x.shape[-3]).reshape(-1, 1, 1) * (x.shape[-2] * x.shape[-1])
    return _volume(columns, planes, x), _volume(
        places.flatten(1).gather(1, in_column.flatten(1)).reshape(columns.shape), planes, x
    )


def avg_pool3d(
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    across, along = _split(kernel_size, stride, (padding, 0))
    planes = aten.avg_pool2d(_planes(x), *across, ceil_mode, count_include_pad, divisor_override)
    columns = aten.avg_pool2d(_columns(planes), *along, ceil_mode, count_include_pad, divisor_override and 1)
    return _volume(columns, planes, x)


def _windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """Give each window's positions, the last repeated to make all as long, and which of them are its own."""
    numbers = torch.arange(count).unsqueeze(1)
    starts, ends = numbers * size // count, ((numbers + 1) * size + count - 1) // count
    is_even = isinstance(size, int) and size % count == 0
    positions = starts + torch.arange(size // count + (0 if is_even else 2))
    return torch.minimum(positions, ends - 1), positions < ends


def _taken(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return torch.unflatten(x.index_select(axis, positions.flatten()), axis, positions.shape)


def adaptive_avg_pool(x: Tensor, output_size: Sequence[int]) -> Tensor:
    for axis, count in enumerate(output_size, -len(output_size)):
        if count == 1:
            x = x.mean(axis, keepdim=True)
            continue
        positions, is_own = _windows(x.shape[axis], count)
        trailing = [1] * (-axis - 1)
        total = _taken(x, axis, positions).masked_fill(~is_own.reshape(*is_own.shape, *trailing), 0).sum(axis)
        x = total / is_own.to(x.dtype).sum(1).reshape(-1, *trailing)
    return x


def adaptive_max_pool(x: Tensor, output_size: Sequence[int], axes: int) -> tuple[Tensor, Tensor]:
    """From the last axis to the first, so that the first of equal values wins, as in eager."""
    plane = x.shape[-axes:]
    places = torch.arange(math.prod(plane))
    places = places.reshape(plane).expand(x.shape)
    for axis, count in reversed(list(enumerate(list(output_size) * (axes // len(output_size)), -axes))):
        if count == 1:
            windows, candidates = x.unsqueeze(axis - 1), places.unsqueeze(axis - 1)
        else:
            positions, _ = _windows(x.shape[axis], count)
            windows, candidates = _taken(x, axis, positions), _taken(places, axis, positions)
        x, places = windows.amax(axis), candidates.gather(axis, windows.argmax(axis, keepdim=True)).squeeze(axis)
    return x, places


def adaptive_avg_pool_of_any_size(x: Tensor, output_size: Sequence[int]) -> Any:
    """The runtime has this, but lowering would take a dynamic size for the example's."""
    is_fixed = all(isinstance(size, int) for size in x.shape[-len(output_size) :])
    return NotImplemented if is_fixed or set(output_size) == {1} else adaptive_avg_pool(x, output_size)


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.max_pool3d.default: max_pool3d,
    aten.max_pool3d_with_indices.default: max_pool3d_with_indices,
    aten.avg_pool3d.default: avg_pool3d,
    aten.adaptive_avg_pool1d.default: adaptive_avg_pool_of_any_size,
    aten.adaptive_avg_pool2d.default: adaptive_avg_pool_of_any_size,
    aten.adaptive_avg_pool3d.default: adaptive_avg_pool,
    aten.adaptive_max_pool1d.default: partial(adaptive_max_pool, axes=1),
    aten.adaptive_max_pool2d.default: partial(adaptive_max_pool, axes=2),
    aten.adaptive_max_pool3d.default: partial(adaptive_max_pool, axes=3),
}
