"""Compute at export what does not depend on the inputs, unless storing the result would bloat the file."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import networkx as nx
import torch
from torch import fx

from ptekit.rewrites.editing import add_constant, constant_value
from ptekit.tensors import tensors_in
from ptekit.upstream.torch_internals import is_pure_aten

# Folding may add this much to the file in all: a fixed amount, and a share of the weights.
SPARE_BYTES = 1 << 16
SPARE_SHARE = 0.01


def fold_constants(module: fx.GraphModule) -> None:
    order = {node: position for position, node in enumerate(module.graph.nodes)}
    stored = {node for node in order if constant_value(module, node) is not None}
    known = set(stored)
    for node in order:
        if _is_foldable(node) and known.issuperset(node.all_input_nodes):
            known.add(node)
    links = nx.Graph((node, source) for node in known - stored for source in [node, *node.all_input_nodes])
    groups = [sorted(group - stored, key=order.__getitem__) for group in nx.connected_components(links)]
    spare = SPARE_BYTES + int(SPARE_SHARE * _bytes(stored))
    for group in sorted(groups, key=lambda group: (_growth(group), order[group[0]])):
        while group and _growth(group) > spare:
            group = _without(group, max(_results(group), key=lambda node: _bytes([node])))
        spare -= max(_growth(group), 0)
        _fold(module, group)


def _is_foldable(node: fx.Node) -> bool:
    """Operators from outside ATen stay: folding a dequantization would undo a model's quantization."""
    if node.target is not operator.getitem and not is_pure_aten(node):
        return False
    values = tensors_in(node.meta.get("val"))
    is_static = all(isinstance(size, int) for value in values for size in value.shape)
    if not values or not is_static or any(user.op == "output" for user in node.users):
        return False
    return node.target is not torch.ops.aten.expand.default or _bytes([node]) <= SPARE_BYTES


def _bytes(nodes: Iterable[fx.Node]) -> int:
    return sum(x.numel() * x.element_size() for node in nodes for x in tensors_in(node.meta["val"]))


def _results(group: list[fx.Node]) -> list[fx.Node]:
    """Select the nodes that something outside the group reads."""
    members = set(group)
    return [node for node in group if not members.issuperset(node.users)]


def _growth(group: list[fx.Node]) -> int:
    members = set(group)
    sources = {source for node in group for source in node.all_input_nodes} - members
    return _bytes(_results(group)) - _bytes(source for source in sources if members.issuperset(source.users))


def _without(group: list[fx.Node], dropped: fx.Node) -> list[fx.Node]:
    """Leave `dropped` to run time, with everything that is computed from it."""
    gone = {dropped}
    for node in group:
        if not gone.isdisjoint(node.all_input_nodes):
            gone.add(node)
    return [node for node in group if node not in gone]


def _fold(module: fx.GraphModule, group: list[fx.Node]) -> None:
    values: dict[fx.Node, Any] = {}
    for node in group:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: values.get(x, constant_value(module, x)))
        assert callable(node.target)
        values[node] = node.target(*args, **kwargs)
    for node in _results(group):
        if isinstance(values[node], torch.Tensor):
            node.replace_all_uses_with(add_constant(module, values[node].clone(), node))
