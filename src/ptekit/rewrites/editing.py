"""Tools for editing a graph while keeping the shape and dtype of every node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ptekit.nodes import operator_name

_PROVENANCE = ("nn_module_stack", "stack_trace", "custom")


def value_of(argument: Any) -> Any:
    """Replace each node in `argument` by its fake value."""
    return fx.map_arg(argument, lambda node: node.meta["val"])


def fake_mode(graph: fx.Graph) -> Any:
    return graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode


def constant_value(module: fx.GraphModule, node: Any) -> Tensor | None:
    """Return the tensor that `node` reads, if no call of the model changes it."""
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    if any(user.target is torch.ops.aten.copy_.default and user.args[0] is node for user in node.users):
        return None
    value = getattr(module, str(node.target))
    return value if isinstance(value, Tensor) else None


def add_constant(module: fx.GraphModule, value: Tensor, before: fx.Node) -> fx.Node:
    with module.graph.inserting_before(before):
        node = module.graph.create_node("get_attr", "pending", name=f"constant_{before.name}")
    node.target = node.name
    while hasattr(module, node.target):
        node.target += "_"
    value = value.detach().contiguous()
    module.register_buffer(node.target, value)
    node.meta["val"] = fake_mode(module.graph).from_tensor(value, static_shapes=True)
    return node


def add_call(before: fx.Node, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, args, kwargs)
    _inherit(node, before)
    refresh(node)
    return node


def refresh(node: fx.Node) -> None:
    """Work out the node's shape and dtype again, from its inputs'."""
    assert callable(node.target)
    with fake_mode(node.graph):
        node.meta["val"] = node.target(*value_of(node.args), **value_of(node.kwargs))
    node.meta.pop("tensor_meta", None)


def replace_with(
    node: fx.Node,
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    refine: Callable[[fx.GraphModule, Sequence[Any]], fx.GraphModule] = lambda traced, values: traced,
) -> None:
    """Replace `node` by the operators that `function(**arguments)` runs, unless that returns NotImplemented."""
    # The tracer tells inputs apart by identity, and one node may serve as several arguments.
    distinct: dict[fx.Node, None] = {}
    fx.map_arg(dict(arguments), distinct.setdefault)

    def on_values(*values: Any) -> Any:
        result = function(**fx.map_arg(dict(arguments), dict(zip(distinct, values, strict=True)).__getitem__))
        return None if result is NotImplemented else tuple(result) if isinstance(result, tuple) else result

    with fake_mode(node.graph):
        values = value_of(list(distinct))
        traced = refine(make_fx(on_values, pre_dispatch=True)(*values), values)
    if traced.graph.output_node().args[0] is None:
        return
    traced.graph.eliminate_dead_code()
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), distinct, strict=True))
    for constant in traced.graph.find_nodes(op="get_attr"):
        assert node.graph.owning_module is not None
        copies[constant] = add_constant(node.graph.owning_module, getattr(traced, constant.target), node)
    known = set(copies.values())
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(traced.graph, copies)
    for new in set(copies.values()) - known:
        _inherit(new, node)
        new.meta["stands_for"] = operator_name(node)
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    for item in list(node.users):  # Each takes one of several results.
        if item.users:
            item.replace_all_uses_with(result[item.args[1]])  # type: ignore[index,arg-type]
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def _inherit(new: fx.Node, old: fx.Node) -> None:
    new.meta.update({key: old.meta[key] for key in _PROVENANCE if key in old.meta})
