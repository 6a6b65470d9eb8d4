"""A generating program's graphs as one that scores a whole passage, for calibration and simulation in PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ptekit.attention import ATTEND, LAST, RECALL, REMEMBER
from ptekit.binary import FORWARD
from ptekit.language.eager import Passage
from ptekit.language.spec import ENCODE


def whole_inputs(passage: Passage, rows: Tensor) -> tuple[Any, ...]:
    return passage.source, passage.tokens[None], torch.zeros(1, dtype=torch.long), rows


def whole_graph(modules: Mapping[str, Any]) -> fx.GraphModule:
    """It takes `whole_inputs`, and gives a tuple with the scores of those rows. Nodes keep their marks."""
    graph, stored = fx.Graph(), {}
    source, tokens, positions, rows = map(graph.placeholder, ("source", "tokens", "positions", "rows"))
    for name, inputs in ((ENCODE, [source]), (FORWARD, [tokens, positions])):
        if (module := modules.get(name)) is None:
            continue
        copies = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
        for node in module.graph.find_nodes(op="get_attr"):
            stored[target := f"{name}_{node.target}"] = getattr(module, node.target)
            copies[node] = graph.get_attr(target)
            copies[node].meta.update(node.meta)
        outputs = graph.graph_copy(module.graph, copies)
    graph.output(outputs)
    remembered: Any = ()
    for node in graph.nodes:
        if node.target is REMEMBER:
            remembered = node.args[1]
        elif node.target is RECALL:
            query, layer, scale = node.args
            node.target, node.args = _mix, (query, *remembered[2 * layer : 2 * layer + 2], scale)
        elif node.target is ATTEND:
            node.target = _attend
        elif node.target is LAST:
            node.target, node.args = torch.index_select, (node.args[0], 1, rows)
    whole = fx.GraphModule(stored, graph)
    whole.graph.eliminate_dead_code()
    whole.recompile()
    return whole


def _mix(query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool = False) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    mixed = functional.scaled_dot_product_attention(
        query, key, value, is_causal=is_causal, scale=scale, enable_gqa=True
    )
    return mixed.transpose(1, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, _: Tensor, bias: Tensor | None, slots: int, scale: float, cap: float
) -> Tensor:
    if bias is None:
        return _mix(query, key, value, scale, is_causal=True)
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("bqhw,bkhw->bhqk", query, key) * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    return torch.einsum("bhqk,bkhw->bqhw", (scores + bias[..., : key.shape[1]]).softmax(-1), value)
