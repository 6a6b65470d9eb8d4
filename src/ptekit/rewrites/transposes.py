"""Remove a transpose and its inverse, where what lies between works on any layout, as a rotary embedding does."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ptekit.nodes import state_writes
from ptekit.rewrites.editing import add_call, depends_on_layout, value_of

aten = torch.ops.aten

_MOST_OPERATIONS = 32
_POINTWISE = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.neg.default)
_ALONG_AN_AXIS = (aten.slice.Tensor, aten.cat.default)  # It is their second argument.


def cancel_transposes(module: fx.GraphModule) -> None:
    if depends_on_layout(module) or state_writes(module.graph):
        return
    for end in module.graph.find_nodes(op="call_function", target=aten.transpose.int):
        region = _Region(end)
        if all(user.op != "output" for user in end.users) and region.is_closed():
            end.replace_all_uses_with(region.transposed(end.all_input_nodes[0]))


class _Region:
    """What a transpose reads, back to transposes of the same axes, and to tensors that lie alike either way."""

    def __init__(self, end: fx.Node) -> None:
        self._end, self._rank, self._axes = end, value_of(end).ndim, _axes(end)
        self._inner: set[fx.Node] = set()
        self._has_inverse = False
        self._made: dict[fx.Node, fx.Node] = {}

    def is_closed(self) -> bool:
        if len(self._axes) != 2 or not self._gather(self._end.all_input_nodes[0]):
            return False
        return self._has_inverse and all(x in self._inner or x is self._end for own in self._inner for x in own.users)

    def transposed(self, node: fx.Node) -> fx.Node:
        if node not in self._made:
            if self._is_inverse(node):
                self._made[node] = node.all_input_nodes[0]
            elif node in self._inner:
                args: Any = fx.map_arg(node.args, self.transposed)
                self._made[node] = add_call(node, node.target, *args, **node.kwargs)  # type: ignore[arg-type]
            else:
                self._made[node] = add_call(node.next, aten.transpose.int, node, *sorted(self._axes))
        return self._made[node]

    def _gather(self, node: fx.Node) -> bool:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.ndim != self._rank:
            return False
        if self._is_inverse(node):
            self._has_inverse = True
            return True
        first, second = sorted(self._axes)
        is_flat = any(isinstance(size, int) and size == 1 for size in (value.shape[first], value.shape[second]))
        if node in self._inner or (is_flat and second - first == 1 and node.op == "call_function"):
            return True
        is_beside = node.target in _ALONG_AN_AXIS and node.args[1:] and node.args[1] % self._rank not in self._axes
        if not (node.target in _POINTWISE or is_beside) or len(self._inner) > _MOST_OPERATIONS:
            return False
        self._inner.add(node)
        return all(map(self._gather, node.all_input_nodes))

    def _is_inverse(self, node: fx.Node) -> bool:
        return node.target is aten.transpose.int and _axes(node) == self._axes


def _axes(transpose: Any) -> set[int]:
    return {axis % max(value_of(transpose).ndim, 1) for axis in transpose.args[1:]}
