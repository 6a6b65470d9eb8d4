"""What a model does with dynamic sizes, in forms that the runtime can follow."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.nodes import operator_name
from ptekit.rewrites.editing import add_call, value_of
from ptekit.upstream.torch_internals import SIZE_FUNCTIONS, named_arguments

aten = torch.ops.aten

# The runtime's arithmetic on plain numbers has the last four, and none of the others.
_ON_TENSORS = {
    operator.pow: aten.pow.Tensor_Tensor,
    **{function: getattr(aten, name).default for name, function in SIZE_FUNCTIONS.items()},
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
}
_LACKING = list(_ON_TENSORS)[:-4]
_TAKE_A_TENSOR = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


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
    """Compute a factor such as `length ** -0.5` on tensors of one element."""
    for node in list(module.graph.nodes):
        if node.target in _TAKE_A_TENSOR and _needs_tensors(node.args[1]) and value_of(node).is_floating_point():
            node.update_arg(1, add_call(node, aten.to.dtype, _as_tensor(node.args[1], node), value_of(node).dtype))


def _needs_tensors(number: Any) -> bool:
    if not isinstance(number, fx.Node) or number.target not in _ON_TENSORS:
        return False
    return number.target in _LACKING or any(map(_needs_tensors, number.args))


def _as_tensor(number: Any, before: fx.Node) -> fx.Node:
    if _needs_tensors(number):
        return add_call(before, _ON_TENSORS[number.target], *(_as_tensor(x, before) for x in number.args))
    return add_call(before, aten.full.default, [], number, dtype=torch.float64)
