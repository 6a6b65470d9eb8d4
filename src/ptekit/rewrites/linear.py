"""Write a product with a constant matrix as `linear`, the form that quantizers recognise and delegates pre-pack."""

from __future__ import annotations

import torch
from torch import fx

from ptekit.nodes import operator_name
from ptekit.rewrites.editing import add_call, add_constant, constant_value, value_of

aten = torch.ops.aten


def matmul_to_linear(module: fx.GraphModule) -> None:
    transposed: dict[fx.Node, fx.Node] = {}
    for node in list(module.graph.nodes):
        if not _fits(module, node):
            continue
        *bias, x, matrix = node.args
        if matrix not in transposed:
            weight = constant_value(module, matrix)
            # With any other kind of use, the file would hold the matrix in both layouts.
            if weight is None or not all(_fits(module, user) and user.args[-1] is matrix for user in matrix.users):
                continue
            transposed[matrix] = add_constant(module, weight.t(), node)
        linear = add_call(node, aten.linear.default, x, transposed[matrix], *bias)
        linear.meta["stands_for"] = operator_name(node)
        node.replace_all_uses_with(linear)


def _fits(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.target not in (aten.matmul.default, aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    *bias, x, matrix = value_of(node.args)
    has_plain_bias = not bias or (
        constant_value(module, node.args[0]) is not None and bias[0].shape == matrix.shape[1:]
    )
    return bool(matrix.is_floating_point() and matrix.ndim == 2 and x.ndim >= 2 and has_plain_bias)
