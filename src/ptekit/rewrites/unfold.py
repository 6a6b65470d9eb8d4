"""Write integer weights as floats behind a quantize operator, which is what `fold_quantize=False` gives."""

from __future__ import annotations

import torch
from torch import fx

from ptekit.nodes import is_dequantize, operator_name
from ptekit.rewrites.editing import add_call, add_constant, constant_value


def unfold_weights(module: fx.GraphModule) -> None:
    for node in list(filter(is_dequantize, module.graph.nodes)):
        name = operator_name(node).removeprefix("quantized_decomposed::de")
        if name in ("quantize_per_tensor", "quantize_per_channel") and constant_value(module, node.args[0]) is not None:
            assert callable(node.target)
            weight = node.target(*fx.map_arg(node.args, lambda source: constant_value(module, source)))
            quantize = getattr(torch.ops.quantized_decomposed, name).default
            node.update_arg(0, add_call(node, quantize, add_constant(module, weight, node), *node.args[1:]))
