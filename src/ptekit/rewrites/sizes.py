"""What a model does with dynamic sizes, in forms that the runtime can follow."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.nodes import is_operation, operator_name
from ptekit.rewrites.editing import add_call, trace_before, value_of
from ptekit.tensors import tensors_in
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

# The runtime's arithmetic on plain numbers has the last five, and none of the others.
_ON_TENSORS = {
    operator.pow: aten.pow.Tensor_Tensor,
    torch.sym_sqrt: aten.sqrt.default,
    operator.neg: aten.neg.default,
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
}
_LACKING = list(_ON_TENSORS)[:-5]
_TAKE_A_TENSOR = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def _floor(x: Any) -> Any:
    return -math.ceil(-x)


def _half_to_even(x: Any) -> Any:
    twice = _floor(x + 0.5) + math.ceil(x - 0.5)  # Odd at a tie.
    return (twice + twice % 4 // 3) // 2


# A size reaches the runtime rounded only up, or toward zero.
_ROUNDINGS: dict[Any, Any] = {math.floor: _floor, round: _half_to_even}


def fixed_ranks(module: fx.GraphModule) -> None:
    """PyTorch squeezes a dynamic axis whenever its size is 1, but a program's ranks cannot change."""
    for node, fixed in list(dynamic_squeezes(module.graph)):
        node.target, node.args, node.kwargs = aten.squeeze.dims, (node.args[0], fixed), {}
    module.recompile()


def dynamic_squeezes(graph: fx.Graph) -> Iterator[tuple[fx.Node, list[int]]]:
    """Yield each with those of its axes that are always 1."""
    for node in graph.nodes:
        if operator_name(node) == "aten::squeeze":
            shape = value_of(node.args[0]).shape
            named = named_arguments(node).get("dim", range(len(shape)))
            axes = [axis for axis in ([named] if isinstance(named, int) else named) if shape]
            if not all(isinstance(shape[axis], int) for axis in axes):
                yield node, [axis for axis in axes if statically_known_true(shape[axis] == 1)]


def sizes_as_tensors(module: fx.GraphModule) -> None:
    """Compute a number such as `length ** -0.5` on tensors of one element."""
    for node in list(module.graph.nodes):
        if node.target in _ROUNDINGS and node.args[1:] in ((), (None,)):
            node.replace_all_uses_with(trace_before(node, _ROUNDINGS[node.target], {"x": node.args[0]}))
        elif node.target is operator.pow and isinstance(power := node.args[1], int) and 0 < power <= 4:
            node.replace_all_uses_with(reduce(partial(add_call, node, operator.mul), [node.args[0]] * power))
        for number in filter(_needs_tensors, node.all_input_nodes) if is_operation(node) else ():
            tensor, dtype = _as_tensor(number, node), tensors_in(value_of(node))[0].dtype
            if node.target in _TAKE_A_TENSOR and number is node.args[1] and dtype.is_floating_point:
                node.update_arg(1, add_call(node, aten.to.dtype, tensor, dtype))
            elif isinstance(value_of(number), torch.SymFloat):
                node.replace_input_with(number, add_call(node, aten.item.default, tensor))


def _needs_tensors(number: Any) -> bool:
    if not isinstance(number, fx.Node) or number.target not in _ON_TENSORS:
        return False
    return number.target in _LACKING or any(map(_needs_tensors, number.args))


def _as_tensor(number: Any, before: fx.Node) -> fx.Node:
    if _needs_tensors(number):
        return add_call(before, _ON_TENSORS[number.target], *(_as_tensor(x, before) for x in number.args))
    return add_call(before, aten.full.default, [], number, dtype=torch.float64)
