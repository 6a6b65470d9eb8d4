"""Compute only the rows that are read. A classifier of one token needs the last layers for that token alone."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.nodes import is_conversion
from ptekit.rewrites.editing import add_call, depends_on_layout, refresh, value_of
from ptekit.upstream.torch_internals import is_pure_aten, named_arguments

aten = torch.ops.aten

_NORMS = (aten.layer_norm.default, aten.rms_norm.default)


class _Rows(NamedTuple):
    axis: int
    """From the end, as broadcasting counts."""
    start: int | None
    end: int | None


def select_early(module: fx.GraphModule) -> None:
    if depends_on_layout(module):
        return
    needs: dict[fx.Node, _Rows] = {}
    row_inputs: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in reversed(module.graph.nodes):
        read = {needs[user] if node in row_inputs[user] else _selection(user) for user in node.users}
        if len(read) == 1 and (rows := read.pop()):
            needs[node], row_inputs[node] = rows, _row_inputs(node, rows)
    narrowed: set[fx.Node] = set()
    for node in list(module.graph.nodes):
        sources = row_inputs[node]
        # Before the first linear layer there is too little work to save.
        if sources and (node.target is aten.linear.default or narrowed.intersection(sources)):
            for source in (own for own in sources if own not in narrowed):
                node.replace_input_with(source, add_call(node, aten.slice.Tensor, source, *needs[node]))
            refresh(node)
            narrowed.add(node)
        elif node.target is aten.select.int and node.args[0] in narrowed:
            node.update_arg(2, 0)
            refresh(node)
        elif node.target is aten.slice.Tensor and node.args[0] in narrowed:
            node.args, node.kwargs = node.args[:1], {}
            refresh(node)


def _selection(node: fx.Node) -> _Rows | None:
    if node.target not in (aten.select.int, aten.slice.Tensor) or len(node.all_input_nodes) > 1:
        return None
    own = named_arguments(node)
    shape = value_of(own["self"]).shape
    axis = own["dim"] % len(shape) - len(shape)
    if node.target is aten.select.int:
        rows = _Rows(axis, own["index"], own["index"] + 1 or None)
    elif own["step"] == 1:
        rows = _Rows(axis, own["start"], own["end"])
    else:
        return None
    if isinstance(shape[axis], int):
        return rows if 0 < len(range(shape[axis])[rows.start : rows.end]) < shape[axis] else None
    return rows if rows[1:] in ((0, 1), (-1, None)) else None


def _row_inputs(node: fx.Node, rows: _Rows) -> list[fx.Node]:
    """If each row of the node comes from the same row of its inputs, give the inputs that have such rows."""
    if not is_pure_aten(node) or not isinstance(result := value_of(node), torch.Tensor):
        return []
    if any(map(is_conversion, node.all_input_nodes)):  # A slice between them would undo the quantization.
        return []
    if node.target is aten.linear.default or node.target in _NORMS:
        mixed = len(node.args[1]) if node.target in _NORMS else 1  # type: ignore[arg-type]
        x, *others = (x for x in node.args if isinstance(x, fx.Node))
        is_plain = node.target in _NORMS or [value_of(x).ndim for x in others] in ([2], [2, 1])
        return [x] if rows.axis < -mixed and is_plain and x not in others else []
    if torch.Tag.pointwise not in node.target.tags:  # type: ignore[union-attr]
        return []
    sizes = {
        x: value_of(x).shape[rows.axis] for x in node.all_input_nodes if getattr(value_of(x), "ndim", 0) >= -rows.axis
    }
    whole = [x for x, size in sizes.items() if statically_known_true(size == result.shape[rows.axis])]
    return whole if all(x in whole or statically_known_true(size == 1) for x, size in sizes.items()) else []
