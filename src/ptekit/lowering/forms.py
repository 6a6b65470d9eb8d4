"""Put edge operators into the forms that XNNPACK takes, so that they do not cut its partition."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from ptekit.nodes import is_conversion, operator_name, origin
from ptekit.upstream.exir import ops
from ptekit.upstream.torch_internals import fake_result

aten = ops.edge.aten

_CASTS = ("aten::_to_copy", "dim_order_ops::_to_dim_order_copy")
_RESHAPES = ("aten::squeeze_copy", "aten::unsqueeze_copy")
_MOST_AXES = 6
# A mean is a product with a row of this length, which XNNPACK pads to as many as 64 rows.
_WIDEST_NORM = 8192


def delegable_forms(on_cpu: Container[int | None], module: fx.GraphModule) -> PassResult:
    for node in list(module.graph.nodes):
        name = operator_name(node)
        with module.graph.inserting_before(node):
            if name in _CASTS:
                _cast_number(module, node)
            elif name == "aten::view_copy":
                node.args = (node.args[0], _inferable_shape(node) or node.args[1])
            elif origin(node) in on_cpu or not _reads_floats(node):
                continue
            elif name == "aten::native_layer_norm":
                _spell_out_norm(module, node)
            elif name == "aten::mean":
                _mean_as_products(module, node)
            elif name == "aten::split_with_sizes_copy":
                _split_as_slices(node)
            elif name == "aten::pow" and node.args[1] == 3:  # As in GPT-2's activation.
                node.target, node.args = (
                    aten.mul.Tensor,
                    (node.args[0], _call(node, aten.mul.Tensor, *node.args[:1] * 2)),
                )
            elif name in _RESHAPES and (shape := _inferable_shape(node)):
                node.target, node.args, node.kwargs = aten.view_copy.default, (node.args[0], shape), {}
    _gather_siblings(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    return PassResult(module, True)


def _gather_siblings(graph: fx.Graph) -> None:
    """The partitioner cuts after layers that share a dynamic range, as query and key do, if other nodes lie between."""
    latest: dict[fx.Node, fx.Node] = {}
    for layer in graph.find_nodes(op="call_function", target=aten.linear.default):
        x, *weights = layer.all_input_nodes
        stored = [x for own in weights for x in (own.all_input_nodes if is_conversion(own) else [own])]
        if is_conversion(x) and all(own.op == "placeholder" for own in stored):
            if sibling := latest.get(shared := x.all_input_nodes[0]):
                for node in (layer, *(own for own in layer.all_input_nodes if own > sibling)):
                    sibling.append(node)
            latest[shared] = layer


def _reads_floats(node: fx.Node) -> bool:
    """Beside a conversion, the delegate would take the new operators for quantized ones."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    value = source.meta.get("val") if isinstance(source, fx.Node) and not is_conversion(source) else None
    is_float = isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.is_contiguous()
    return is_float and 0 < value.ndim < _MOST_AXES  # type: ignore[union-attr]


def _inferable_shape(node: fx.Node) -> list[int] | None:
    """XNNPACK can infer one dynamic size, but its partitioner refuses a symbolic one."""
    shape = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
    return shape if shape.count(-1) <= 1 and 0 not in shape else None


def _cast_number(module: fx.GraphModule, node: fx.Node) -> None:
    """A whole number, as in `x + 3`, becomes an integer tensor that each call would cast outside the delegate."""
    if (number := _number(node.args[0])) is not None and all(user.op != "output" for user in node.users):
        node.replace_all_uses_with(_constant(module, node, number.to(node.meta["val"].dtype)))


def _number(source: Any) -> torch.Tensor | None:
    """Give the value of a number that lowering has made a tensor."""
    number = getattr(source.meta["val"], "constant", None) if getattr(source, "op", None) == "placeholder" else None
    return number if number is not None and number.ndim == 0 else None


def _spell_out_norm(module: fx.GraphModule, node: fx.Node) -> None:
    """The delegate has no norm and no quick mean of a row. Unlike the CPU's kernel, this uses all cores."""
    arguments: Any = node.args
    x, (width, *others), gain, shift, eps = arguments
    if others or not isinstance(width, int) or width > _WIDEST_NORM or any(user.args[1] for user in node.users):
        return
    if x.meta["val"].ndim < 2 or not _is_never_empty(x):
        return

    call = partial(_call, node)
    # From each row's first value, or a constant row would keep the rounding of its mean, and be scaled up to 1.
    shifted = call(aten.sub.Tensor, x, call(aten.slice_copy.Tensor, x, x.meta["val"].ndim - 1, 0, 1))
    centred = call(aten.sub.Tensor, shifted, _row_means(module, node, shifted))
    variance = _row_means(module, node, call(aten.mul.Tensor, centred, centred), eps)
    result = call(aten.mul.Tensor, centred, call(aten.rsqrt.default, variance))
    for operator, operand in ((aten.mul.Tensor, gain), (aten.add.Tensor, shift)):
        result = result if operand is None else call(operator, result, operand)
    for user in node.users:
        user.replace_all_uses_with(result)


def _mean_as_products(module: fx.GraphModule, node: fx.Node) -> None:
    """As in an RMS norm."""
    x = node.all_input_nodes[0]
    shape, is_kept = x.meta["val"].shape, node.args[2:3] == (True,) and not node.kwargs
    is_of_rows = is_kept and len(shape) > 1 and node.args[1] in ([-1], [len(shape) - 1])
    if node.users and is_of_rows and isinstance(shape[-1], int) and shape[-1] <= _WIDEST_NORM and _is_never_empty(x):
        user, *others = node.users
        is_shifted = not others and user.target is aten.add.Tensor and not user.kwargs
        plus = _number(user.args[1]) if is_shifted and user.meta["val"].dtype == torch.float32 else None
        (node if plus is None else user).replace_all_uses_with(_row_means(module, node, x, float(plus or 0)))


def _split_as_slices(node: Any) -> None:
    x, sizes = node.args[:2]
    axis = node.args[2] if node.args[2:] else 0
    if all(isinstance(size, int) and size for size in sizes) and len(sizes) > 1 and _is_never_empty(x):
        ends = [0, *accumulate(sizes)]
        for part in node.users:
            part.replace_all_uses_with(_call(node, aten.slice_copy.Tensor, x, axis, *ends[part.args[1] :][:2]))


def _is_never_empty(x: Any) -> bool:
    return all(not isinstance(size, int) or size for size in x.meta["val"].shape)


def _row_means(module: fx.GraphModule, node: fx.Node, rows: fx.Node, plus: float = 0.0) -> fx.Node:
    width = rows.meta["val"].shape[-1]
    constants = (_constant(module, node, own) for own in (torch.full((1, width), 1 / width), torch.tensor([plus])))
    return _call(node, aten.linear.default, rows, *constants)


def _call(node: fx.Node, operator: Any, *args: Any) -> fx.Node:
    """Add a part of `node`."""
    new = node.graph.call_function(operator, args)
    value = fake_result(
        node.all_input_nodes[0].meta["val"].fake_mode, operator, fx.map_arg(args, lambda x: x.meta["val"])
    )
    new.meta.update(node.meta, val=value, tensor_meta=None)
    return new


def _constant(module: fx.GraphModule, node: fx.Node, value: torch.Tensor) -> fx.Node:
    module.register_buffer(name := f"{node.name}_{len(module.graph.nodes)}", value)
    constant = module.graph.get_attr(name)
    constant.meta["val"] = node.all_input_nodes[0].meta["val"].fake_mode.from_tensor(value, static_shapes=True)
    return constant
