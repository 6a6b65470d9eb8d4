"""Equal values may be sorted in any order, so whatever depends on that order is no fault of a file."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

_SORTS = (aten.sort.default, aten.sort.stable, aten.argsort.default, aten.argsort.stable, aten.topk.default)


def with_other_ties(node: fx.Node, x: Any, result: Any) -> Any:
    """Given the first argument and the result, point every index of a tied value at another of the same value."""
    if node.target not in _SORTS or not x.ndim or (own := named_arguments(node)).get("stable"):
        return result
    if isinstance(result, Tensor):
        return _others(x, own["dim"], result)
    return result[0], _others(x, own["dim"], result[1])


def _others(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x, indices = x.movedim(dim, -1).double(), indices.movedim(dim, -1)
    (ordered, places), values = x.contiguous().sort(stable=True), x.gather(-1, indices).contiguous()
    last_place = x.shape[-1] - 1
    first = places.gather(-1, torch.searchsorted(ordered, values).clamp(max=last_place))
    last = places.gather(-1, (torch.searchsorted(ordered, values, right=True) - 1).clamp(0, last_place))
    return torch.where(values.isnan(), indices, torch.where(indices == first, last, first)).movedim(-1, dim)
