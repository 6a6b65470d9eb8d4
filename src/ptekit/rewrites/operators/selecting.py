"""Operators whose result has a size that depends on values. Each becomes a selection by a mask, which has a bound."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptekit.upstream.torch_internals import depends_on_values

aten = torch.ops.aten


def _places(mask: Tensor) -> Tensor:
    return torch.arange(mask.shape[0]).masked_select(mask)


def nonzero(x: Tensor) -> Any:
    """Lowering takes the result to be stored by columns, and the runtime writes it by rows."""
    if not x.ndim:
        return NotImplemented
    places, coordinates = _places(x.flatten().bool()), []
    for size in reversed(x.shape):
        coordinates.append(places.fmod(size))
        places = places // size
    return torch.stack(coordinates[::-1], 1)


def is_placed_by_values(x: Tensor, dim: int, index: Any = None, start: Any = None, end: Any = None, **_: Any) -> bool:
    return any(map(depends_on_values, (index,) if index is not None else (start, end, x.shape[dim])))


def _place(x: Tensor, dim: int, index: Any) -> Tensor:
    place = torch.full((1,), index, dtype=torch.long)
    return torch.where(place < 0, place + x.shape[dim], place)


def slice_by_values(x: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    """Lowering would ask how the bounds compare with zero and with the size."""
    size = x.shape[dim]
    bounds = (
        torch.full((), bound, dtype=torch.long)
        for bound in (0 if start is None else start, size if end is None else end)
    )
    low, high = (torch.where(bound < 0, bound + size, bound).clamp(min=0) for bound in bounds)
    places = torch.arange(size)
    x = torch.cat([x, x.sum(dim, True, dtype=x.dtype)], dim)  # The runtime cannot select from an empty axis.
    return x.index_select(dim, _places((places >= low) & (places < high) & ((places - low).fmod(step) == 0)))


def unique(x: Tensor, is_sorted: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Give the values, the number of each element's value, and the counts."""
    flat = x.flatten()
    values, order = (flat, torch.arange(flat.shape[0])) if is_sorted else flat.sort()
    is_first = (values != values.roll(1)) | (torch.arange(flat.shape[0]) == 0)
    numbers, starts = is_first.long().cumsum(0) - 1, _places(is_first)
    counts = torch.zeros_like(numbers).scatter_add(0, numbers, torch.ones_like(numbers))
    inverse = numbers.scatter(0, order, numbers).reshape(x.shape)
    return values.index_select(0, starts), inverse, counts.index_select(0, numbers.index_select(0, starts))


# These need their equivalents only where `is_placed_by_values`.
INDEXERS: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: slice_by_values,
    aten.select.int: lambda x, dim, index: x.index_select(dim, _place(x, dim, index)).squeeze(dim),
    aten.select_scatter.default: lambda x, src, dim, index: x.index_copy(
        dim, _place(x, dim, index), src.unsqueeze(dim)
    ),
}
EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    **INDEXERS,
    aten.nonzero.default: nonzero,
    aten._unique2.default: lambda x, **_: unique(x),
    aten.unique_consecutive.default: lambda x, dim, **_: unique(x, True) if dim is None else NotImplemented,
}
