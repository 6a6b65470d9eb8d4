"""Every random operator from `randn`, so that the check has one source of noise to hold still."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _normal(size: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.randn(size).to(dtype or torch.float32)


def _uniform(size: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Neither 0 nor 1, which rounding would give now and then."""
    dtype = dtype or torch.float32
    step = torch.finfo(dtype).eps / 2
    return (0.5 + 0.5 * (_normal(size) / math.sqrt(2)).erf()).to(dtype).clamp(step, 1 - step)


def _integers(high: int, size: Sequence[int], low: int = 0, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return ((_uniform(size, torch.float64) * (high - low)).long() + low).to(_index_type(dtype))


def _index_type(dtype: Any) -> torch.dtype:
    """A schema gives its default as a number."""
    return dtype if isinstance(dtype, torch.dtype) else torch.long


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dtype=None, **others: draw(size=x.shape, dtype=dtype or x.dtype, **others)


def normal(mean: Any, std: Any, size: Sequence[int] | None = None, **others: Any) -> Tensor:
    if size is None:
        tensors = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))
        size, others = tensors[0].shape, {"dtype": tensors[0].dtype}
    return _normal(size, **others) * std + mean  # type: ignore[no-any-return]


def bernoulli(x: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (_uniform(x.shape) > 1 - (x if p is None else p)).to(x.dtype)


def dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return NotImplemented
    is_kept = _uniform(x.shape) > p
    return x * is_kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0), is_kept


def multinomial(x: Tensor, num_samples: int, replacement: bool, **_: Any) -> Tensor:
    """A race, in which each class waits an exponential time at its own rate."""
    if replacement:
        x = x.unsqueeze(-2).expand(*x.shape[:-1], num_samples, x.shape[-1])
    speeds = x / -_uniform(x.shape).log()
    return speeds.argmax(-1) if replacement else speeds.topk(num_samples)[1]


def uniform(x: Tensor, to: float, **others: Any) -> Tensor:
    return _uniform(x.shape, x.dtype) * (to - others["from"]) + others["from"]  # type: ignore[no-any-return]


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.rand.default: _uniform,
    aten.rand_like.default: _like(_uniform),
    aten.randn_like.default: _like(_normal),
    aten.randint.default: _integers,
    aten.randint.low: _integers,
    aten.randint_like.default: _like(_integers),
    aten.randint_like.low_dtype: _like(_integers),
    aten.randperm.default: lambda n, dtype, **_: _normal([n]).argsort().to(_index_type(dtype)),
    aten.normal_functional.default: _like(normal),
    **dict.fromkeys(
        (aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, aten.normal.float_float), normal
    ),
    **dict.fromkeys((aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor), bernoulli),
    aten.exponential.default: lambda x, lambd, **_: _uniform(x.shape, x.dtype).log() / -lambd,
    aten.native_dropout.default: dropout,
    aten.multinomial.default: multinomial,
    aten.uniform.default: uniform,
}
