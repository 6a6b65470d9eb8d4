"""Everything that a module's Python code can keep between calls, beyond its parameters and buffers."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

REGISTRIES = (*vars(nn.Module()), "_flat_weights", "_flat_weight_refs")
"""The attributes in which torch itself keeps a module's parts."""
_MOST_DEPTH = 5


def kept_values(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each attribute, and what lies in it through containers and helper objects, under a dotted path."""
    seen: set[int] = set()

    def walk(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        yield path, value
        if depth < _MOST_DEPTH and (items := _contents(value)) and id(value) not in seen:
            seen.add(id(value))
            for key, item in items:
                yield from walk(f"{path}.{key}", item, depth + 1)

    for path, part in module.named_modules():
        for name, value in list(vars(part).items()):
            if name not in REGISTRIES:
                yield from walk(f"{path}.{name}".lstrip("."), value, 0)


def snapshot(module: nn.Module) -> dict[str, Any]:
    """Two are equal if a call changed nothing. A tensor counts by its identity and its writes."""
    return {path: _mark(value) for path, value in kept_values(module)}


def is_helper(value: Any) -> bool:
    """Tell whether `forward` might keep state in this object. The standard library's queues and loggers stay live."""
    is_own = type(value).__module__.partition(".")[0] not in sys.stdlib_module_names or type(value) is SimpleNamespace
    is_plain = isinstance(getattr(value, "__dict__", None), dict)
    return is_own and is_plain and not isinstance(value, torch.Tensor | nn.Module | Enum)


def _contents(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    return list(vars(value).items()) if is_helper(value) else []


def _mark(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Identity(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    return repr(value) if isinstance(value, int | float | str | np.generic | None) else type(value)


class _Identity:
    """Keeps the value alive, so that no other gets its id."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value
