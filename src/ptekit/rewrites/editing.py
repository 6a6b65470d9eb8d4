"""Tools for editing a graph while keeping the shape and dtype of every node."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, fx

from ptekit.nodes import PROVENANCE, is_written, operator_name
from ptekit.upstream.decompositions import Tracer, as_written
from ptekit.upstream.pytree import tree_flatten, tree_unflatten


def value_of(argument: Any) -> Any:
    """Replace each node in `argument` by its fake value."""
    return fx.map_arg(argument, lambda node: node.meta["val"])


def along_both_axes(setting: Sequence[int]) -> list[int]:
    """A 2-D convolution's stride, padding or dilation may be one number."""
    return list(setting) * (2 // len(setting))


def fake_mode(graph: fx.Graph) -> Any:
    return graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode


@contextmanager
def on_fake_values(graph: fx.Graph) -> Iterator[None]:
    """For calls outside a trace. The next trace would otherwise look for any sizes that these make up."""
    with (mode := fake_mode(graph)), mode.shape_env.ignore_fresh_unbacked_symbols():
        yield


def constant_value(module: fx.GraphModule, node: Any) -> Tensor | None:
    """Return the tensor that `node` reads, if no call of the model changes it."""
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    if is_written(node):
        return None
    value = getattr(module, str(node.target))
    return value if isinstance(value, Tensor) else None


def depends_on_layout(module: fx.GraphModule) -> bool:
    """`as_strided` reads memory, and so sees whatever changes how a tensor lies in it."""
    return any(operator_name(node) == "aten::as_strided" for node in module.graph.nodes)


def owned_constant(module: fx.GraphModule, node: Any) -> Tensor | None:
    """The same if it has one use, so that a changed copy would not add to the file."""
    value = constant_value(module, node)
    return value if value is not None and len(node.users) == 1 else None


def scale_argument(node: fx.Node, position: int, factors: Tensor, *, axis: int) -> None:
    """Multiply a constant argument along an axis, if the node has that argument."""
    module = node.graph.owning_module
    assert module is not None
    if position < len(node.args) and (value := constant_value(module, node.args[position])) is not None:
        scaled = (value.movedim(axis, -1) * factors).movedim(-1, axis).to(value.dtype)
        node.update_arg(position, add_constant(module, scaled, node))


def add_constant(module: fx.GraphModule, value: Tensor | fx.GraphModule, before: fx.Node) -> fx.Node:
    with module.graph.inserting_before(before):
        node = module.graph.create_node("get_attr", "pending", name=f"constant_{before.name}")
    node.target = node.name
    while hasattr(module, node.target):
        node.target += "_"
    if isinstance(value, fx.GraphModule):  # The body of a loop.
        module.add_module(node.target, value)
        return node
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
    with on_fake_values(node.graph):
        node.meta["val"] = node.target(*value_of(node.args), **value_of(node.kwargs))
    node.meta.pop("tensor_meta", None)


def replace_with(
    node: fx.Node, function: Callable[..., Any], arguments: Mapping[str, Any], tracer: Tracer = as_written
) -> list[fx.Node]:
    """Replace `node` by the operators that `function(**arguments)` runs, and give them.

    If the function returns NotImplemented, the node stays.
    """
    previous = node.prev
    if (result := trace_before(node, function, arguments, tracer)) is None:
        return []
    added = []
    while (previous := previous.next) is not node:
        added.append(previous)
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    for item in list(node.users):  # Each takes one of several results.
        if item.users:
            item.replace_all_uses_with(result[item.args[1]])
        node.graph.erase_node(item)
    node.graph.erase_node(node)
    return added


def inline(node: fx.Node, tracer: Tracer, kernel: Callable[..., Any] | None = None) -> list[fx.Node]:
    """Replace `node` by the operators that the tracer takes it, or a kernel for it, apart into."""
    operator: Any = kernel or node.target
    arguments = {"args": node.args, "kwargs": node.kwargs}
    return replace_with(node, lambda args, kwargs: operator(*args, **kwargs), arguments, tracer)


def trace_before(
    node: fx.Node, function: Callable[..., Any], arguments: Mapping[str, Any], tracer: Tracer = as_written
) -> Any:
    """Insert the operators that `function(**arguments)` runs. Give its result as nodes, or None for NotImplemented."""
    # The tracer tells inputs apart by identity, and one node may serve as several arguments.
    distinct: dict[fx.Node, None] = {}
    fx.map_arg(dict(arguments), distinct.setdefault)
    nestings = []

    def on_values(*values: Any) -> Any:
        result = function(**fx.map_arg(dict(arguments), dict(zip(distinct, values, strict=True)).__getitem__))
        leaves, nesting = tree_flatten(None if result is NotImplemented else result)
        nestings.append(nesting)
        return leaves

    with fake_mode(node.graph):
        traced = tracer(on_values, value_of(list(distinct)))
    if list(traced.graph.output_node().args[0]) == [None]:  # type: ignore[arg-type]
        return None
    traced.graph.eliminate_dead_code()
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), distinct, strict=True))
    for constant in traced.graph.find_nodes(op="get_attr"):
        assert node.graph.owning_module is not None
        copies[constant] = add_constant(node.graph.owning_module, getattr(traced, constant.target), node)
    known = set(copies.values())
    with node.graph.inserting_before(node):
        leaves: Any = node.graph.graph_copy(traced.graph, copies)
    for new in set(copies.values()) - known:
        _inherit(new, node)
        new.meta["stands_for"] = operator_name(node)
    return tree_unflatten(leaves, nestings[0])


def _inherit(new: fx.Node, old: fx.Node) -> None:
    new.meta.update({key: old.meta[key] for key in PROVENANCE if key in old.meta})
