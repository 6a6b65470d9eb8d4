"""Graphs that were quantized before they reached us."""

from __future__ import annotations

from collections import Counter

import torch
from torch import fx, nn

from ptekit.errors import PtekitError
from ptekit.graph import Graph
from ptekit.nodes import is_conversion, is_dequantize, operator_name
from ptekit.precision import Precision
from ptekit.upstream.torch_internals import named_arguments

_DYNAMIC, _FLOAT = 0, None
# By the bits of activations, and of weights.
_PRECISIONS = {
    (8, 8): Precision.INT8,
    (8, 4): Precision.A8W4,
    (16, 16): Precision.A16W16,
    (16, 8): Precision.A16W8,
    (16, 4): Precision.A16W4,
    (16, 2): Precision.A16W2,
    (_DYNAMIC, 8): Precision.INT8_DYNAMIC,
    (_DYNAMIC, 4): Precision.INT4,
    (_FLOAT, 8): Precision.FP16W8,
}
_LAYERS = ("aten::conv", "aten::linear", "aten::matmul", "aten::mm", "aten::addmm")


def require_converted(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, fx.GraphModule) and any(hasattr(x, "calculate_qparams") for x in part.children()):
            raise PtekitError(
                "the model is prepared for quantization, but not converted. Call convert_pt2e on it first."
            )


def existing_precision(graph: Graph) -> Precision | None:
    """Name what most of a quantized graph uses, or give None for a float graph."""
    steps = [node for node in graph.module.graph.nodes if is_dequantize(node)]
    if not steps:
        return None
    weights = [x for x in steps if _is_constant(x) and any(operator_name(user).startswith(_LAYERS) for user in x.users)]
    weight_bits = _commonest([bits for bits in map(_bits, weights) if bits < 32]) or 8
    activation_bits = _commonest([_DYNAMIC if _is_dynamic(x) else _bits(x) for x in steps if not _is_constant(x)])
    precision = _PRECISIONS.get((activation_bits, weight_bits), Precision.INT8)
    has_blocks = any("affine" in operator_name(x) or "group" in operator_name(x) for x in weights)
    return Precision.A16W4_BLOCK if precision is Precision.A16W4 and has_blocks else precision


def without_rounding(graph: Graph) -> Graph:
    """Give the graph with activations clipped to their ranges but not rounded: the nearest thing to its float model."""
    graph = graph.fork()
    for node in list(graph.module.graph.nodes):
        if not is_dequantize(node) or _is_constant(node) or not is_conversion(node.all_input_nodes[0]):
            continue
        arguments, source = named_arguments(node), node.all_input_nodes[0].all_input_nodes[0]
        if isinstance(scale := arguments.get("scale"), float):
            bounds = ((arguments[end] - arguments["zero_point"]) * scale for end in ("quant_min", "quant_max"))
            node.target, node.args, node.kwargs = torch.ops.aten.clamp.default, (source, *bounds), {}
        else:
            node.replace_all_uses_with(source)
    graph.module.graph.eliminate_dead_code()
    return graph.fork()


def _commonest(values: list[int]) -> int | None:
    return Counter(values).most_common(1)[0][0] if values else None


def _is_constant(step: fx.Node) -> bool:
    source = step.all_input_nodes[0]
    return source.op == "get_attr" or (is_conversion(source) and _is_constant(source))


def _is_dynamic(step: fx.Node) -> bool:
    return any(source.op != "get_attr" for source in step.all_input_nodes[1:])


def _bits(step: fx.Node) -> int:
    arguments = named_arguments(step)
    if arguments.get("quant_min") is None or arguments.get("quant_max") is None:
        return int(8 * step.all_input_nodes[0].meta["val"].element_size())
    needed = int(arguments["quant_max"] - arguments["quant_min"]).bit_length()
    return next(bits for bits in (2, 4, 8, 16, 32, 64) if bits >= needed)
