"""Find the operations whose values no single scale can hold, by running the float graph on a few samples."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from ptekit.errors import explained
from ptekit.graph import Graph
from ptekit.isolation import borrowed
from ptekit.nodes import is_layer, operator_name, origin
from ptekit.tensors import Tensors, fresh_copies

_SAMPLES = 4
# Additive masks begin at about this, as in BERT's -10,000.
_MASK = -9000.0
# Past this ratio of ranges, the quieter tensor keeps fewer than 3 of its 8 bits.
_MOST_RATIO = 32
_JOINS = ("aten::cat", "aten::concat", "aten::stack", "aten::hstack", "aten::vstack")
_STEEP_NEAR_ZERO = ("aten::log", "aten::log2", "aten::log10", "aten::reciprocal", "aten::rsqrt")
# These pass values on, so the quantizer gives both of their sides one scale.
_MOVES = (
    *("aten::reshape", "aten::flatten", "aten::unflatten", "aten::permute", "aten::transpose", "aten::t"),
    *("aten::squeeze", "aten::unsqueeze", "aten::slice", "aten::select", "aten::expand", "aten::clone"),
    *("aten::contiguous", "aten::clamp", "aten::clamp_min", "aten::relu"),
)


def unrepresentable(graph: Graph, samples: Iterable[Tensors]) -> set[int]:
    """Give their origin marks."""
    ranges = _Ranges(graph.module)
    with borrowed(graph.module), explained("the model does not run on a sample of the data"):
        for inputs in islice(samples, _SAMPLES):
            ranges.run(*fresh_copies(inputs))
    found: set[fx.Node] = set()
    for node in graph.module.graph.nodes:
        if not ranges.masks.isdisjoint([node, *node.all_input_nodes]):
            found.add(node)
        elif operator_name(node) in _JOINS:
            peaks = [peak for source in node.all_input_nodes if (peak := ranges.peaks.get(source))]
            # A layer that reads the result has weights to suit each part, and calibration shows what that costs.
            if peaks and max(peaks) > _MOST_RATIO * min(peaks) and not any(map(is_layer, spread := _readers(node))):
                found |= {node, *spread}
        elif operator_name(node) in _STEEP_NEAR_ZERO or _is_cast_to_integers(node):
            found |= {node, *_writers(node)}
    return {number for node in found if (number := origin(node)) is not None}


def _is_cast_to_integers(node: fx.Node) -> bool:
    """Such floats are indices or counts."""
    if operator_name(node) not in ("aten::to", "aten::_to_copy"):
        return False
    before, after = node.all_input_nodes[0].meta["val"].dtype, node.meta["val"].dtype
    return bool(before.is_floating_point and after in (torch.int64, torch.int32))


def _readers(node: fx.Node) -> set[fx.Node]:
    passing = (user for user in node.users if operator_name(user) in (*_MOVES, *_JOINS))
    return {*node.users, *(reader for user in passing for reader in _readers(user))}


def _writers(node: fx.Node) -> set[fx.Node]:
    """The node magnifies its input's error, back to the operations that computed those values."""
    found = set(node.all_input_nodes)
    for source in node.all_input_nodes:
        is_offset = operator_name(source) in (*_MOVES, "aten::add") and len(source.all_input_nodes) == 1
        found |= _writers(source) if is_offset or operator_name(source) in _JOINS else set()
    return found


class _Ranges(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.peaks: dict[fx.Node, float] = {}
        self.masks: set[fx.Node] = set()

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            low, high = map(float, value.aminmax())
            self.peaks[n] = max(self.peaks.get(n, 0), -low, high)
            if low < _MASK and high < -low / _MOST_RATIO:
                self.masks.add(n)
        return value
