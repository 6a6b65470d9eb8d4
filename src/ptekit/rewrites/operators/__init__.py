"""Write operators that the stock runtime lacks, or computes wrongly, with others that it has."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_aggregate

from ptekit.nodes import is_operation, operator_name
from ptekit.rewrites.editing import inline, replace_with, value_of
from ptekit.rewrites.operators import (
    arithmetic,
    detection,
    drawing,
    integers,
    matrices,
    pooling,
    scattering,
    selecting,
    sorting,
)
from ptekit.rewrites.operators.complex_numbers import split_complex, touches_complex
from ptekit.runtime.kernels import has_kernel
from ptekit.upstream.decompositions import core_parts, in_core_operators, simplified
from ptekit.upstream.torch_internals import is_aten, is_foreign, may_mutate, named_arguments, python_kernel

# Each takes its operator's arguments by their names. It returns NotImplemented to leave the operator as it is.
_EQUIVALENTS = {
    operator: function
    for family in (arithmetic, drawing, integers, matrices, pooling, scattering, selecting, sorting)
    for operator, function in family.EQUIVALENTS.items()
}
# The runtime has kernels for these, but they need their equivalents even as a part of another operator.
_UNSOUND = {*drawing.EQUIVALENTS, torch.ops.aten.nonzero.default}
_verdicts: dict[Hashable, bool] = {}


def runtime_operators(module: fx.GraphModule) -> None:
    _replace_all(list(module.graph.nodes))
    _replace_all(node for node in split_complex(module) if not touches_complex(node))


def _replace_all(nodes: Iterable[fx.Node], outer: frozenset[Any] = frozenset()) -> None:
    """A replacement may need replacing in turn. `outer` has the operators that these nodes stand for."""
    for node in nodes:
        if (target := node.target) not in outer and node.users and is_operation(node) and not may_mutate(node):
            _replace_all(_replace(node), outer | {target})


def _replace(node: fx.Node) -> list[fx.Node]:
    if is_aten(node) and touches_complex(node):
        return inline(node, in_core_operators)
    is_integral = node.target in integers.EQUIVALENTS
    if is_integral and not integers.is_affected(node.target, value_of(node)):
        return []
    if function := _EQUIVALENTS.get(node.target) or detection.EQUIVALENTS.get(operator_name(node)):
        arguments = {"x" if name in ("self", "input") else name: x for name, x in named_arguments(node).items()}
        if node.target in selecting.INDEXERS and not selecting.is_placed_by_values(**value_of(arguments)):
            return []  # Slices are many, and tracing each to learn this is slow.
        if is_integral or node.target in _UNSOUND or not _is_scalar(value_of(node.args[0])):
            with suppress(GuardOnDataDependentSymNode):
                return replace_with(node, function, arguments)
    # What cannot be taken apart is left for a delegate to take, or for lowering to name.
    with suppress(Exception):
        if is_foreign(node) and (kernel := python_kernel(node.target)):
            return inline(node, in_core_operators, kernel)
        if is_aten(node) and not has_kernel(node) and _has_troublesome_parts(node):
            is_core = any(part.target is node.target for part in core_parts(node))
            return inline(node, simplified if is_core else in_core_operators)
    return []


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim


def _has_troublesome_parts(node: fx.Node) -> bool:
    key = node.target, repr(map_aggregate(value_of((node.args, node.kwargs)), _kind))
    if key not in _verdicts:
        _verdicts[key] = False
        with suppress(Exception):
            parts = list(filter(is_operation, core_parts(node)))
            _verdicts[key] = any(x.target in _UNSOUND or touches_complex(x) or not has_kernel(x) for x in parts)
    return _verdicts[key]


def _kind(value: Any) -> Any:
    """Keep what may decide how an operator decomposes, so that all layers of one kind are looked at once."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim
    if isinstance(value, bool | str | torch.dtype | None):
        return value
    return type(value), isinstance(value, float) and value == 0
