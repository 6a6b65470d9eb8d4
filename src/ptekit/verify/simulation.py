"""Run a graph in PyTorch as its target would: quantized, or in float16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from ptekit.capture.graph import Graph
from ptekit.nodes import is_conversion
from ptekit.precision import Precision
from ptekit.rewrites.editing import constant_value


def simulator(graph: Graph, precision: Precision) -> nn.Module:
    graph = graph.fork()
    if precision is Precision.FP16:
        return _InFloat16(graph.module)
    # Converting the weights again on every call would take longer than the model itself.
    for node in filter(is_conversion, graph.module.graph.nodes):
        values = {source: constant_value(graph.module, source) for source in node.all_input_nodes}
        if all(value is not None for value in values.values()) and not isinstance(node.meta.get("val"), tuple):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            # A parameter, because whoever runs a module copies its buffers.
            setattr(graph.module, name := f"converted_{node.name}", nn.Parameter(node.target(*args, **kwargs), False))
            node.op, node.target, node.args, node.kwargs = "get_attr", name, (), {}
    graph.module.graph.eliminate_dead_code()
    return graph.fork().module


class _InFloat16(nn.Module):
    """Rounds every weight and result to float16, with sums in float32."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        return _Narrowing(self.module).run(*inputs)


class _Narrowing(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        is_state = any(user.target is torch.ops.aten.copy_.default and user.args[0] is n for user in n.users)
        return value if is_state else map_aggregate(value, _narrowed)


def _narrowed(value: Any) -> Any:
    return value.half().float() if isinstance(value, Tensor) and value.dtype == torch.float32 else value
