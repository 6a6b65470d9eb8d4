"""Run a graph in PyTorch as its target would: quantized, or in a narrower float."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from ptekit.digests import digest, graph_digest
from ptekit.graph import Graph
from ptekit.isolation import Runner, running
from ptekit.nodes import is_conversion, is_layer, is_written, operator_name
from ptekit.precision import Precision
from ptekit.quantize.dynamic import dynamic_source
from ptekit.reuse import is_reusing, reused
from ptekit.rewrites.editing import add_call, constant_value
from ptekit.rewrites.sizes import fixed_ranks
from ptekit.targets.base import Target
from ptekit.tensors import Tensors

_PRODUCTS = ("aten::mm", "aten::bmm", "aten::matmul", "aten::addmm", "aten::baddbmm", "aten::einsum")
_TF32_BITS = -(1 << 13)
_MOST_KEPT_BYTES = 1 << 16


@contextmanager
def simulating(graph: Graph, precision: Precision, target: Target) -> Iterator[Runner]:
    """For a graph whose noise is held still. In a build, one back end's chips often ask for the same results."""
    with running(simulator(graph, precision, target)) as run:
        if graph.state or not is_reusing():
            yield run
            return
        known: dict[str, Tensors] = reused(("simulated", graph_digest(graph), precision, target.name), dict)

        def run_once(inputs: Tensors) -> Tensors:
            outputs = known.get(key := digest(inputs)) or run(inputs)
            if sum(x.nbytes for x in outputs) <= _MOST_KEPT_BYTES:
                known[key] = outputs
            return outputs

        yield run_once


def simulator(graph: Graph, precision: Precision, target: Target) -> nn.Module:
    graph = graph.fork()
    fixed_ranks(graph.module)
    output = graph.module.graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    for index, axes in graph.vanishing.items():
        results[index] = add_call(output, torch.ops.aten.squeeze.dims, results[index], axes)
    output.args = (tuple(results),)
    if precision in target.relaxed.values():
        return _Interpreted(graph.module, _AllInFloat16)
    if precision.is_narrow_float:
        return _Interpreted(graph.module, _ProductsInTf32 if precision is Precision.TF32 else _WideSums)
    _dynamic_ranges_by_row(graph.module.graph)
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


def _dynamic_ranges_by_row(graph: fx.Graph) -> None:
    """The graph finds one range for a linear layer's whole input at run time, but XNNPACK finds one for each row."""
    for node in graph.nodes:
        is_whole = "tensor" in str(node.target).rpartition(".")[2]
        if (
            is_whole
            and (source := dynamic_source(node))
            and all(operator_name(x) == "aten::linear" for x in node.users)
        ):
            node.target, node.args, node.kwargs = rounded_by_row, (source,), {}


def rounded_by_row(x: Tensor) -> Tensor:
    low, high = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0)
    step = ((high - low) / 255).clamp(min=torch.finfo(x.dtype).tiny)
    zero = (low / step).round()
    return (x / step).round_().clamp_(zero, zero + 255).mul_(step)


class _Interpreted(nn.Module):
    def __init__(self, module: fx.GraphModule, interpreter: Callable[[fx.GraphModule], fx.Interpreter]) -> None:
        super().__init__()
        self.module, self._interpreter = module, interpreter

    def forward(self, *inputs: Tensor) -> Any:
        return self._interpreter(self.module).run(*inputs)


class _AllInFloat16(fx.Interpreter):
    """Rounds every weight and result to float16, with sums in float32."""

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        is_state = is_written(n)
        return value if is_state else map_aggregate(value, _narrowed)


def _narrowed(value: Any) -> Any:
    return value.half().float() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


class _WideSums(fx.Interpreter):
    """For a graph that has its own casts. Products add up in float32, as on a GPU; on most CPUs that is faster too."""

    def run_node(self, n: fx.Node) -> Any:
        if not callable(n.target) or not (is_layer(n) or operator_name(n) in _PRODUCTS):
            return super().run_node(n)
        args, kwargs = map_aggregate(self.fetch_args_kwargs_from_env(n), self._factor)
        return n.target(*args, **kwargs).to(n.meta["val"].dtype)

    def _factor(self, value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


class _ProductsInTf32(_WideSums):
    def _factor(self, value: Any) -> Any:
        """Tensor cores drop the low bits, and do not round."""
        if isinstance(value, Tensor) and value.dtype == torch.float32 and value.ndim > 1:
            return (value.view(torch.int32) & _TF32_BITS).view(torch.float32)
        return super()._factor(value)
