"""Elementwise functions, running products and norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptekit.upstream.torch_internals import largest

aten = torch.ops.aten


def _sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0) if x.is_floating_point() else x < 0


def _hypotenuse(x: Tensor, other: Tensor) -> Tensor:
    """Scaled, since the squares may overflow or vanish."""
    unit = torch.maximum(x.abs(), other.abs()).clamp(torch.finfo(x.dtype).tiny, torch.finfo(x.dtype).max)
    x, other = x / unit, other / unit
    return (x * x + other * other).sqrt() * unit


def _ignoring_nan(choose: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, other: choose(torch.where(x.isnan(), other, x), torch.where(other.isnan(), x, other))


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    halfway = torch.nn.functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (halfway * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _scan(x: Tensor, dim: int, join: Callable[[Tensor, Tensor], Tensor], neutral: float) -> Tensor:
    """Each step doubles the span that an element has taken in."""
    x, span = x.movedim(dim, -1), 1
    while span < largest(x.shape[-1]):
        x = join(x, torch.nn.functional.pad(x, (span, 0), value=neutral)[..., :-span])
        span *= 2
    return x.movedim(-1, dim)


def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return _scan(x.to(dtype or (x.dtype if x.is_floating_point() else torch.long)), dim, torch.mul, 1)


def cummax(x: Tensor, dim: int) -> Any:
    if x.is_floating_point():
        values, indices = (-x).cummin(dim)
        return -values, indices
    values, indices = (~x).cummin(dim)
    return ~values, indices


def group_norm(x: Tensor, num_groups: int, **others: Any) -> Tensor:
    """The runtime takes the mean's square from the mean square, which leaves nothing where the mean is large."""
    groups = x.reshape(x.shape[0], num_groups, -1)
    return aten.group_norm((groups - groups.mean(2, keepdim=True)).reshape(x.shape), num_groups, **others)  # type: ignore[no-any-return]


def instance_norm(x: Tensor, use_input_stats: bool, **others: Any) -> Any:
    if not use_input_stats or others["running_mean"] is not None:
        return NotImplemented
    return aten.instance_norm(x - x.mean(list(range(2, x.ndim)), keepdim=True), use_input_stats=True, **others)


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(
        (aten.__lshift__.Scalar, aten.__lshift__.Tensor), lambda x, other: aten.bitwise_left_shift(x, other)
    ),
    **dict.fromkeys(
        (aten.__rshift__.Scalar, aten.__rshift__.Tensor), lambda x, other: aten.bitwise_right_shift(x, other)
    ),
    aten._neg_view.default: lambda x: -x,
    aten.signbit.default: _sign_bit,
    aten.hypot.default: _hypotenuse,
    aten.fmax.default: _ignoring_nan(torch.maximum),
    aten.fmin.default: _ignoring_nan(torch.minimum),
    aten.exp2.default: lambda x: 2.0**x,
    aten.erfc.default: lambda x: 1 - x.erf(),
    aten.angle.default: lambda x: torch.where(x.isnan(), x, (x < 0) * math.pi),
    aten.bilinear.default: _bilinear,
    aten.empty_permuted.default: lambda size, dtype, **_: torch.zeros(size, dtype=dtype),
    aten.cumprod.default: cumprod,
    aten.cummax.default: cummax,
    aten.logcumsumexp.default: lambda x, dim: _scan(x, dim, torch.logaddexp, -torch.inf),
    aten.group_norm.default: group_norm,
    aten.instance_norm.default: instance_norm,
}
