"""Torch's own arithmetic on the real and imaginary parts of complex tensors, which it has not made public."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch._subclasses.complex_tensor import ComplexTensor
from torch._subclasses.complex_tensor._ops.common import lookup_complex
from torch.utils._pytree import tree_map, tree_map_only


class Parts(NamedTuple):
    real: Any
    imaginary: Any


def on_parts(operator: Any, args: Any, kwargs: Any) -> Any:
    """Call an operator with `Parts` for its complex tensors, or give NotImplemented if torch has no way to."""
    if (function := lookup_complex(operator)) is None:
        return NotImplemented
    args, kwargs = tree_map(_joined, (args, kwargs), is_leaf=lambda x: isinstance(x, Parts))
    return tree_map_only(ComplexTensor, lambda z: Parts(z.re, z.im), function(*args, **kwargs))


def _joined(value: Any) -> Tensor | Any:
    return ComplexTensor(*value) if isinstance(value, Parts) else value
