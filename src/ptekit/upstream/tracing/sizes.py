"""Keep a size dynamic through the Python that would turn it into a constant."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

Shadow = tuple[str, str]
"""A Python module, and the built-in that its code calls on a dynamic size."""

_SYMBOLIC = torch.SymInt | torch.SymFloat


def _on_a_tensor(name: str, x: Any) -> Any:
    return getattr(torch.full((), x, dtype=torch.float64), name)().item()


_MATH: dict[str, Callable[..., Any]] = {
    "sqrt": torch.sym_sqrt,
    "log": lambda x, base=math.e: _on_a_tensor("log", x) / math.log(base),
    **{name: partial(_on_a_tensor, name) for name in ("log2", "log10", "exp", "sin", "cos")},
}


class _Conversion(type):
    """Stands for `int` or `float`, in calls and in `isinstance`."""

    plain: type
    symbolic: Callable[..., Any]

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.plain)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _on_sizes_too(cls.plain, cls.symbolic, *args, **kwargs)


BUILT_INS = {
    "len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x),
    "int": _Conversion("int", (), {"plain": int, "symbolic": torch.sym_int}),
    "float": _Conversion("float", (), {"plain": float, "symbolic": torch.sym_float}),
}


def following_sizes(shadows: frozenset[Shadow]) -> Iterator[AbstractContextManager[Any]]:
    for name, symbolic in _MATH.items():
        yield patch.object(math, name, partial(_on_sizes_too, getattr(math, name), symbolic))
        for kind in (torch.SymInt, torch.SymFloat):  # NumPy calls the method of an object that it does not know.
            yield patch.object(kind, name, symbolic, create=True)
    yield patch.object(torch, "linspace", partial(_linspace, torch.linspace))
    yield patch.object(torch, "max_pool1d", partial(_max_pool1d, torch.max_pool1d))
    # Python insists that these return plain numbers, so they are replaced, and only where that proved necessary.
    for module, name in shadows:
        yield patch.object(sys.modules[module], name, BUILT_INS[name], create=True)


def _on_sizes_too(plain: Callable[..., Any], symbolic: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (symbolic if args and isinstance(args[0], _SYMBOLIC) else plain)(*args, **kwargs)


def _max_pool1d(plain: Callable[..., torch.Tensor], x: torch.Tensor, *settings: Any, **options: Any) -> Any:
    """Torch's takes the length for a constant."""
    if options or len(settings) != 5 or isinstance(x.shape[-1], int):
        return plain(x, *settings, **options)
    kernel, stride, padding, dilation = ([own] if isinstance(own, int) else list(own) for own in settings[:4])
    planar = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.unsqueeze(-2), *planar, settings[4]).squeeze(-2)


def _linspace(plain: Callable[..., torch.Tensor], start: Any, end: Any, steps: Any, **options: Any) -> Any:
    if not any(isinstance(x, _SYMBOLIC) for x in (start, end, steps)):
        return plain(start, end, steps, **options)
    shares = torch.arange(steps, dtype=torch.float64) / torch.sym_max(steps - 1, 1)
    return (shares * (end - start) + start).to(options.get("dtype") or torch.get_default_dtype())
