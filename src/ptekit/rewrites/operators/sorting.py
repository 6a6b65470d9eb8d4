"""Sorting and its relatives, from `topk`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Always stable: a second pass puts each run of equal values in order of position."""
    size = x.shape[dim]
    keys = x.to(torch.uint8) if x.dtype == torch.bool else x
    values, indices = (own.movedim(dim, -1) for own in keys.topk(size, dim, largest=descending))
    before = torch.cat([values[..., :1], values], -1)[..., :-1]
    differs = (values != before) & ~(values.isnan() & before.isnan())
    order = (differs.long().cumsum(-1) * size + indices).topk(size, largest=False)[1]
    return values.to(x.dtype).movedim(-1, dim), indices.gather(-1, order).movedim(-1, dim)


def kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, indices = (own.select(dim, k - 1) for own in sort(x, dim))
    return (values.unsqueeze(dim), indices.unsqueeze(dim)) if keepdim else (values, indices)


def median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The lower of two middle values, or the first NaN."""
    values, indices = kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    if not x.is_floating_point():
        return values, indices
    has_nan, first_nan = x.isnan().any(dim, keepdim), x.isnan().to(torch.uint8).argmax(dim, keepdim)
    return values.masked_fill(has_nan, torch.nan), torch.where(has_nan, first_nan, indices)


def nan_median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """NaN sorts last."""
    middle = (x.isnan().logical_not().long().sum(dim, True) - 1).clamp(min=0) // 2
    return _picked(sort(x, dim), dim, middle, keepdim)


def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, at its last place."""
    values, indices = sort(x, dim)
    places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    run_starts = torch.where(values != values.roll(1, dim), places, 0).cummax(dim)[0]
    return _picked((values, indices), dim, (places - run_starts).argmax(dim, True), keepdim)


def _picked(pair: tuple[Tensor, Tensor], dim: int, place: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, indices = (own.gather(dim, place) for own in pair)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def search_sorted(
    sorted_sequence: Tensor, x: Tensor, out_int32: bool, right: bool, side: str | None = None, **_: Any
) -> Tensor:
    """Count the boundaries below each value, in any order."""
    boundaries = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence.unsqueeze(-2)
    is_past = boundaries > x.unsqueeze(-1) if right or side == "right" else boundaries >= x.unsqueeze(-1)
    return is_past.logical_not().long().sum(-1).to(torch.int32 if out_int32 else torch.int64)


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.sort.default: sort,
    aten.sort.stable: sort,
    aten.argsort.default: lambda **arguments: sort(**arguments)[1],
    aten.argsort.stable: lambda **arguments: sort(**arguments)[1],
    aten.msort.default: lambda x: sort(x, 0)[0],
    aten.kthvalue.default: kth_value,
    aten.median.dim: median,
    aten.median.default: lambda x: median(x.flatten(), 0, False)[0],
    aten.nanmedian.dim: nan_median,
    aten.nanmedian.default: lambda x: nan_median(x.flatten(), 0, False)[0],
    aten.mode.default: mode,
    aten.searchsorted.Tensor: search_sorted,
}
