"""Compute the queries, keys and values of fused attention in one launch."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ptekit.nodes import operator_name

aten = torch.ops.aten

_HEAD_VIEWS = (aten.reshape.default, aten.permute.default, aten.transpose.int)


def merge_projections(module: fx.GraphModule) -> None:
    """One product fills the GPU better than three, and the attention kernel reads its slices in place."""
    for attention in [node for node in module.graph.nodes if node.target is torch.ops.triton.sdpa]:
        siblings = defaultdict(list)
        for source in dict.fromkeys(map(_before_views, attention.args[:3])):
            if operator_name(source) == "aten::linear" and all(map(_is_private, _constants(source))):
                siblings[source.args[0], len(_constants(source))].append(source)
        for layers in siblings.values():
            if len(layers) > 1:
                _merge(module, sorted(layers))


def _before_views(node: Any) -> Any:
    while node.target in _HEAD_VIEWS:
        node = node.args[0]
    return node


def _constants(layer: fx.Node) -> list[Any]:
    return [x for x in (*layer.args[1:], *layer.kwargs.values()) if x is not None]


def _is_private(node: fx.Node) -> bool:
    """A weight that serves elsewhere would be stored twice, and one that is written to has a second user."""
    return node.op == "get_attr" and "." not in str(node.target) and len(node.users) == 1


def _merge(module: fx.GraphModule, layers: Sequence[fx.Node]) -> None:
    graph, values = module.graph, [layer.meta["val"] for layer in layers]
    columns = list(zip(*map(_constants, layers), strict=True))
    with graph.inserting_before(layers[0]):
        whole = graph.call_function(aten.linear.default, (layers[0].args[0], *(_joined(module, x) for x in columns)))
        whole.meta["val"], start = torch.cat(values, -1), 0
        for layer, value in zip(layers, values, strict=True):
            part = graph.call_function(aten.slice.Tensor, (whole, -1, start, start := start + value.shape[-1]))
            part.meta["val"] = value
            layer.replace_all_uses_with(part)
    for node in (*layers, *(part for parts in columns for part in parts)):
        graph.erase_node(node)


def _joined(module: fx.GraphModule, parts: Sequence[fx.Node]) -> fx.Node:
    names = [str(part.target) for part in parts]
    # Among a program's methods, one name stands for one set of bytes.
    name = f"joined_{hashlib.sha256(repr(names).encode()).hexdigest()[:16]}"
    module.register_buffer(name, torch.cat([getattr(module, own).detach() for own in names]))
    node = module.graph.get_attr(name)
    node.meta["val"] = torch.cat([part.meta["val"] for part in parts])
    return node
