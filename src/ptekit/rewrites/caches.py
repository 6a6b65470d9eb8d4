"""Attention with a cache as plain tensors of fixed shapes, for a back end that takes one token at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from ptekit.attention import ATTEND, LAST
from ptekit.rewrites.editing import add_call, add_constant, trace_before, value_of

# Low enough to hide a slot, and within float16 when it is added to a score.
_HIDDEN = -10_000.0


def cache_as_buffers(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=LAST):
        node.replace_all_uses_with(node.all_input_nodes[0])
    for node in graph.find_nodes(op="call_function", target=ATTEND):
        arguments: dict[str, Any] = dict(
            zip(("query", "key", "value", "start", "bias", "slots", "scale", "cap"), node.args, strict=True)
        )
        _, _, heads, width = value_of(arguments["key"]).shape
        caches = [add_constant(module, torch.zeros(1, heads, arguments["slots"], width), node) for _ in range(2)]
        result, *updated = trace_before(node, _attend, arguments | {"keys": caches[0], "values": caches[1]})
        node.replace_all_uses_with(result)
        for cache, new in zip(caches, updated, strict=True):
            add_call(graph.output_node(), torch.ops.aten.copy_.default, cache, new)
    graph.eliminate_dead_code()


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start: Tensor,
    bias: Tensor | None,
    slots: int,
    scale: float,
    cap: float | None,
    keys: Tensor,
    values: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of constant tables select the slots, since an NPU has few operators on integers."""
    own, later = (torch.embedding(x, start) for x in (torch.eye(slots), torch.ones(slots, slots).triu(1)))
    own = own.reshape(1, 1, slots, 1)
    keys, values = (old * (1.0 - own) + new.transpose(1, 2) * own for old, new in ((keys, key), (values, value)))
    scores = (query.reshape(1, keys.shape[1], -1, keys.shape[3]) * (scale / (cap or 1))) @ keys.transpose(2, 3)
    scores = scores.tanh() * cap if cap else scores
    scores = scores + (later * _HIDDEN if bias is None else bias.clamp(min=_HIDDEN))
    return (scores.softmax(-1) @ values).reshape(query.shape), keys, values
