"""Work out an operator's fake result once for each kind of input. Every pass asks again, for every layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from ptekit.upstream.torch_internals import is_operator

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class UnusualError(Exception):
    """Something that only the stock code handles."""


def is_literal(value: Any) -> bool:
    return type(value) in _LITERALS


def short_name(operator: Any) -> str | None:
    """Name a node as tracing would."""
    return operator.overloadpacket.__name__ if is_operator(operator) else None


def fake_like(x: Any, mode: FakeTensorMode) -> FakeTensor:
    """For use outside the mode."""
    return FakeTensor(mode, torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), x.device)


def kind_of(value: Any) -> Any:
    """Give all that an operator's fake result can depend on."""
    if (kind := type(value)) in _LITERALS:
        return kind, repr(value) if kind is float else value  # 0.0 equals -0.0.
    if issubclass(kind, torch.Tensor):
        if kind is not FakeTensor or value.constant is not None:
            return kind, value.dtype, value.shape, value.stride(), value.requires_grad
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        if value._has_symbolic_sizes_strides:
            sizes = tuple(size if type(size) is int else size.node.expr for size in sizes)
        return value.fake_mode, value.dtype, sizes, value.requires_grad
    if kind in _SYMBOLIC:
        return value.node.shape_env, value.node.expr
    raise UnusualError


def kind_of_call(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    return operator, fx.node.map_aggregate((args, kwargs), kind_of)


class FakeCalls:
    """Nodes with like results share one fake tensor, which no pass writes into."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def __call__(self, operator: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not hasattr(operator, "_schema"):  # Arithmetic on sizes, or a part of a tuple.
            return operator(*args, **kwargs)
        # An operator that reads no tensor takes the mode from its surroundings.
        key = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE), kind_of_call(operator, args, kwargs)
        if (result := self._results.get(key)) is None:
            result = operator(*args, **kwargs)
            parts = result if isinstance(result, list | tuple) else [result]
            if all(type(x) is FakeTensor and x.constant is None for x in parts):
                self._results[key] = result
        return result
