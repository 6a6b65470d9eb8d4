"""Integer arithmetic that the runtime does in floats, which loses the low digits of a large id or hash."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_EXPONENT_BITS = 6  # Past that, only the powers of -1, 0 and 1 fit.


def is_affected(operator: Any, result: Tensor) -> bool:
    if result.dtype is torch.float64:
        return operator is aten.sum.dim_IntList
    return not (result.is_floating_point() or result.is_complex() or result.dtype is torch.bool)


def _remainder(x: Tensor | int, other: Tensor | int) -> Tensor:
    """The runtime also gives the sign of the dividend, and Python that of the divisor."""
    x = x if isinstance(x, Tensor) else torch.zeros_like(other) + x  # type: ignore[arg-type]
    return _rest(x, other, _downward(x, other))


def _downward(x: Tensor, other: Tensor | int) -> Tensor:
    """Qualcomm's flow fails on `//` with a plain number."""
    return torch.div(x, other, rounding_mode="floor")


def _rest(x: Tensor, other: Tensor | int, quotient: Tensor) -> Tensor:
    return x.to(quotient.dtype) - quotient * other


def _toward_zero(x: Tensor, other: Tensor | int) -> Tensor:
    floor = _downward(x, other)
    return floor + ((floor < 0) & (_rest(x, other, floor) != 0)).to(floor.dtype)


def _divide(x: Tensor, other: Tensor | int, rounding_mode: str | None) -> Any:
    return _toward_zero(x, other) if rounding_mode == "trunc" else NotImplemented


def _power(x: Tensor, exponent: int) -> Any:
    if not isinstance(exponent, int) or exponent < 2 or x.dtype is torch.bool:
        return NotImplemented
    half = x if exponent < 4 else _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _powers(x: Tensor | int, exponent: Tensor) -> Tensor:
    rounded = torch.pow(x, exponent)
    square, result = torch.zeros_like(rounded) + x, torch.ones_like(rounded)
    for bit in range(_EXPONENT_BITS):
        result, square = torch.where(exponent & (1 << bit) != 0, result * square, result), square * square
    return torch.where(exponent >> _EXPONENT_BITS == 0, result, rounded)


def _sum(x: Tensor, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> Any:
    """Along one axis, and with no change of type, the runtime adds in float32. Along two it does not."""
    if (
        not x.ndim
        or len(dim or ()) != 1
        or x.dtype is not (dtype or (x.dtype if x.is_floating_point() else torch.long))
    ):
        return NotImplemented
    total = x.unsqueeze(-1).sum([*(axis % x.ndim for axis in dim or ()), x.ndim], keepdim, dtype=dtype)
    return total.squeeze(-1) if keepdim else total


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.remainder.Scalar, aten.remainder.Tensor, aten.remainder.Scalar_Tensor), _remainder),
    **dict.fromkeys((aten.fmod.Scalar, aten.fmod.Tensor), lambda x, other: _rest(x, other, _toward_zero(x, other))),
    **dict.fromkeys((aten.div.Scalar_mode, aten.div.Tensor_mode), _divide),
    **dict.fromkeys((aten.floor.default, aten.ceil.default, aten.trunc.default), lambda x: x.clone()),
    **dict.fromkeys((aten.pow.Scalar, aten.pow.Tensor_Tensor), _powers),
    aten.floor_divide.default: _downward,
    aten.pow.Tensor_Scalar: _power,
    aten.square.default: lambda x: _power(x, 2),
    aten.sum.dim_IntList: _sum,
}
