"""Store weights and do the heavy work in 16 bits, while inputs and outputs keep the model's own dtypes.

As under autocast, matrix products are narrowed, operators that overflow easily are widened, and the rest follow
their inputs.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from ptekit.rewrites.editing import add_call, add_constant, constant_value, refresh, value_of
from ptekit.upstream.torch_internals import holds_a_graph, is_aten

aten = torch.ops.aten
Kinds = tuple[Any, ...]

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_NARROW = (
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.conv_transpose1d, aten.conv_transpose2d),
    *(aten.linear, aten.addmm, aten.mm, aten.bmm, aten.matmul, aten.embedding),
)
# Anything not listed here or above runs in float32, which every kernel supports.
_EITHER = (
    *(aten.add, aten.sub, aten.mul, aten.neg, aten.abs, aten.clamp, aten.maximum, aten.minimum, aten.softmax),
    *(aten.relu, aten.relu6, aten.hardtanh, aten.hardswish, aten.hardsigmoid, aten.leaky_relu, aten.prelu),
    *(aten.sigmoid, aten.silu, aten.tanh, aten.max_pool2d, aten.avg_pool2d, aten.upsample_nearest2d),
    *(aten.reshape, aten.flatten, aten.permute, aten.transpose, aten.t, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.cat, aten.slice, aten.select, aten.pad, aten.constant_pad_nd, aten.adaptive_avg_pool2d, aten.mean),
    aten.unflatten,
)


def narrowing_in(rewrites: Iterable[str]) -> list[str]:
    """Pick the rewrites that are themselves a precision."""
    return [name for name in rewrites if name in (to_half.__name__, to_bfloat16.__name__)]


def to_half(module: fx.GraphModule) -> None:
    _narrow(module, torch.float16, _NARROW)


def to_bfloat16(module: fx.GraphModule) -> None:
    _narrow(module, torch.bfloat16, (*_NARROW, aten.scaled_dot_product_attention))


def has_narrow_weights(module: fx.GraphModule) -> bool:
    """Tell a model that was cast to 16 bits as a whole, and that `to_float32` can widen, from one that casts a part."""
    nodes = list(module.graph.nodes)
    if any(node.target is aten.view.dtype or holds_a_graph(node) for node in nodes):
        return False
    weights = [x for x in module.parameters() if x.ndim > 1 and x.is_floating_point()]
    return bool(weights) and all(x.dtype in _SIXTEEN_BITS for x in weights)


def to_float32(module: fx.GraphModule) -> None:
    """Undo such a cast, but for the inputs, outputs and state. Quantizers and delegates expect float32."""
    output = module.graph.output_node()
    casts: dict[fx.Node, fx.Node] = {}
    dtypes = [x.dtype for x in value_of(output.args[0])]
    for node in list(module.graph.nodes):
        if node.op == "call_function":
            written = node.args[0] if node.target is aten.copy_.default else None
            for source in node.all_input_nodes:
                if source is not written and getattr(source.meta.get("val"), "dtype", None) in _SIXTEEN_BITS:
                    casts[source] = casts.get(source) or _cast(module, source, torch.float32, node)
                    node.replace_input_with(source, casts[source])
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _as_float32)
            refresh(node)
    ends: Iterable[tuple[Any, torch.dtype]] = zip(output.args[0], dtypes, strict=True)  # type: ignore[arg-type]
    output.args = (tuple(x if value_of(x).dtype == dtype else _cast(module, x, dtype, output) for x, dtype in ends),)


def _as_float32(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _SIXTEEN_BITS else argument


def _narrow(module: fx.GraphModule, narrow: torch.dtype, always: Kinds) -> None:
    narrowed: set[fx.Node] = set()
    casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
    for node in list(module.graph.nodes):
        sources = [x for x in node.all_input_nodes if x in narrowed or _is_float32(x.meta.get("val"))]
        is_narrow = _runs_narrow(module, node, sources, narrowed, narrow, always)
        dtype = narrow if is_narrow else torch.float32
        for source in sources:
            if value_of(source).dtype != dtype:
                if (source, dtype) not in casts:
                    casts[source, dtype] = _cast(module, source, dtype, node)
                node.replace_input_with(source, casts[source, dtype])
        if is_narrow:
            narrowed.add(node)
            refresh(node)


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _runs_narrow(
    module: fx.GraphModule,
    node: fx.Node,
    sources: list[fx.Node],
    narrowed: set[fx.Node],
    narrow: torch.dtype,
    always: Kinds,
) -> bool:
    if not is_aten(node) or not _is_float32(node.meta.get("val")):
        return False
    constants = {source: x for source in sources if (x := constant_value(module, source)) is not None}
    numbers = [torch.tensor(x) for x in node.args if isinstance(x, float)]
    if any((x.isfinite() & (x.abs() > torch.finfo(narrow).max)).any() for x in [*constants.values(), *numbers]):
        return False
    kind = node.target.overloadpacket  # type: ignore[union-attr]
    computed = set(sources) - constants.keys()
    return kind in always or (kind in _EITHER and bool(computed) and computed <= narrowed)


def _cast(module: fx.GraphModule, source: fx.Node, dtype: torch.dtype, before: fx.Node) -> fx.Node:
    constant = constant_value(module, source)
    if constant is not None:
        return add_constant(module, constant.to(dtype), before)
    return add_call(before, aten.to.dtype, source, dtype)
