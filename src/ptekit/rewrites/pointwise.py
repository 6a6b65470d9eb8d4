"""Write linear layers as 1x1 convolutions, for a compiler that gets some form of the first wrong."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from ptekit.rewrites.editing import add_constant, constant_value, replace_with
from ptekit.upstream.torch_internals import named_arguments


def linear_to_convolution(module: fx.GraphModule) -> None:
    kernels: dict[fx.Node, fx.Node] = {}
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        arguments = named_arguments(node)
        weight = constant_value(module, source := arguments["weight"])
        if weight is not None and weight.ndim == 2:
            if source not in kernels:
                kernels[source] = add_constant(module, weight[:, :, None, None], node)
            replace_with(node, _as_convolution, arguments | {"weight": kernels[source]})


def _as_convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = input.reshape(1, 1, -1, weight.shape[1]).permute(0, 3, 1, 2)
    return torch.conv2d(rows, weight, bias).permute(0, 2, 3, 1).reshape(*input.shape[:-1], weight.shape[0])
