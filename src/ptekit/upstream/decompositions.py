"""Ways to trace a function, each further down torch's own decompositions than the last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

aten = torch.ops.aten

Tracer = Callable[[Callable[..., Any], Sequence[Any]], fx.GraphModule]


def as_written(function: Callable[..., Any], values: Sequence[Any]) -> fx.GraphModule:
    return make_fx(function, pre_dispatch=True)(*values)


def in_core_operators(function: Callable[..., Any], values: Sequence[Any]) -> fx.GraphModule:
    """As lowering would leave it. Some operators of that kind have no kernel all the same."""
    return _traced(function, values, _core_table())


def simplified(function: Callable[..., Any], values: Sequence[Any]) -> fx.GraphModule:
    """Go to the core operators, one step further, and then from torch's own primitives back to ATen's."""
    module = in_core_operators(function, values)
    further = {op: decomposition_table[op] for op in _operators(module) if op in decomposition_table and not op.is_view}
    module = _traced(module, values, further)
    return _traced(module, values, {op: op.impl_aten for op in _operators(module) if op.namespace == "prims"})


def core_parts(node: fx.Node) -> list[fx.Node]:
    """Give what lowering would make of the node. Sizes are the example's, so that no guard is added."""
    sources = node.all_input_nodes

    def run(*values: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: values[sources.index(source)])
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with FakeTensorMode(shape_env=ShapeEnv()):
        traced = in_core_operators(run, [_at_the_example(source.meta["val"]) for source in sources])
    return [part for part in traced.graph.nodes if part.op == "call_function"]


def _at_the_example(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty([_at_the_example(size) for size in value.shape], dtype=value.dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.pytype(2) if value.node.hint is None else value.node.hint
    return value


def functional_trace(function: Callable[..., Any], values: Sequence[Any], table: Any) -> fx.GraphModule:
    with enable_python_dispatcher(), _ignore_backend_decomps():
        module = make_fx(function, table)(*values)
        if any(operator._schema.is_mutable for operator in _operators(module)):
            module = make_fx(torch.func.functionalize(module), table)(*values)
    return module


def _traced(function: Callable[..., Any], values: Sequence[Any], table: Any) -> fx.GraphModule:
    module = functional_trace(function, values, table)
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # Valid whatever the strides.
    module.recompile()
    return module


@cache
def _core_table() -> Any:
    return torch.export.default_decompositions().materialize()


def _operators(module: fx.GraphModule) -> set[Any]:
    return {node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
