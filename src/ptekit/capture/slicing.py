"""Slices that a dynamic size may be shorter than. The tracer would keep only the sizes on the example's side."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ClampedSlices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            x, keys = args[0], list(args[1]) if isinstance(args[1], tuple) else [args[1]]
            if all(key is None or key is ... or isinstance(key, int | slice) for key in keys):
                named = [position for position, key in enumerate(keys) if isinstance(key, int | slice)]
                for count, position in enumerate(named):
                    axis = count - len(named) if ... in keys[:position] else count
                    if _may_overhang(key := keys[position], x.shape[axis]):
                        x, keys[position] = x.index_select(axis, _places(key, x.shape[axis])), slice(None)
                args = x, tuple(keys)
        return func(*args, **(kwargs or {}))


def _may_overhang(key: Any, size: Any) -> bool:
    """For `[:n]` and `[-n:]`, which are never empty."""
    if not isinstance(key, slice) or isinstance(size, int) or key.step is not None:
        return False
    is_head = not key.start and isinstance(key.stop, int) and key.stop > 2
    return is_head or (key.stop is None and isinstance(key.start, int) and key.start < -2)


def _places(key: slice, size: Any) -> Tensor:
    length = torch.sym_min(size, key.stop or -key.start)
    return torch.arange(length) if key.stop else torch.arange(length) + (size - length)
