"""Scatters that reduce, and embedding bags, which are such a scatter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_BAG_MODES = ("sum", "mean", "amax")


def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Tensor:
    dim %= x.ndim
    src = src[tuple(slice(size) for size in index.shape)]
    counts = torch.zeros_like(x, dtype=torch.long).scatter_add(dim, index, torch.ones_like(index))
    if reduce in ("sum", "mean"):
        total = (x if include_self else x.masked_fill(counts > 0, 0)).scatter_add(dim, index, src)
        divisor = (counts + include_self).clamp(min=1).to(x.dtype)
        return total if reduce == "sum" else total / divisor if x.is_floating_point() else total // divisor
    # The runtime can only add as it scatters. So compare every index with every place.
    limits: Any = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    low, high = (-torch.inf, torch.inf) if x.is_floating_point() else (limits.min, limits.max)
    neutral, join = {"prod": (1, torch.mul), "amax": (low, torch.maximum), "amin": (high, torch.minimum)}[reduce]
    places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - dim))
    spread = torch.where(index.unsqueeze(dim) == places, src.unsqueeze(dim), torch.full((), neutral, dtype=x.dtype))
    reduced = getattr(spread, reduce)(dim + 1).to(x.dtype)
    margins = [size for own, full in zip(reduced.shape[::-1], x.shape[::-1], strict=True) for size in (0, full - own)]
    reduced = torch.nn.functional.pad(reduced, margins)
    return torch.where(counts > 0, join(x, reduced) if include_self else reduced, x)


def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    spread = index.long().reshape(-1, *[1] * (x.ndim - dim % x.ndim - 1)).expand(source.shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self)


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
    **_: Any,
) -> tuple[Tensor]:
    """Only the bags. The other results serve the backward pass."""
    rows = torch.nn.functional.embedding(indices.long(), weight)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    bags = offsets.shape[0] - include_last_offset
    starts = torch.zeros(indices.shape[0] + 1, dtype=torch.long)
    owners = starts.scatter_add(0, offsets.long(), torch.ones_like(offsets, dtype=torch.long)).cumsum(0)[:-1] - 1
    # A last, extra bag takes the padding. What lies past the last offset adds nothing to a sum, but counts otherwise.
    is_tail, owners = owners >= bags, owners.clamp(max=bags - 1)
    rows = rows if _BAG_MODES[mode] == "amax" else rows.masked_fill(is_tail.unsqueeze(1), 0)
    if padding_idx is not None and padding_idx >= 0:
        owners = owners.masked_fill(indices == padding_idx, bags)
    empty = rows.new_zeros(bags + 1, weight.shape[1])
    return (index_reduce(empty, 0, owners, rows, _BAG_MODES[mode], include_self=False)[:-1],)


def histogram(x: Tensor, bins: int, min: float, max: float) -> Tensor:
    x = x.flatten()
    low, high = (x.amin(), x.amax()) if min == max else (x.new_full((), min), x.new_full((), max))
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    is_inside = (x >= low) & (x <= high)
    places = ((x - low) * bins / (high - low)).masked_fill(~is_inside, 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, is_inside.to(x.dtype))


def diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    places = torch.arange(x.numel()).reshape(x.shape).diagonal(offset, dim1, dim2)
    return x.flatten().scatter(0, places.flatten(), src.flatten()).reshape(x.shape)


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.scatter_reduce.two: scatter_reduce,
    aten.histc.default: histogram,
    aten.diagonal_scatter.default: diagonal_scatter,
    aten.index_reduce.default: index_reduce,
    aten.embedding_bag.default: embedding_bag,
    aten.embedding_bag.padding_idx: embedding_bag,
}
