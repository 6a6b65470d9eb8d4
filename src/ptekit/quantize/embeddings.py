"""Store the embedding tables that a quantizer left in float as integers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from operator import is_not

import torch
from torch import Tensor, fx
from torch.nn import functional

from ptekit.nodes import origin
from ptekit.quantize.grids import GROUP, Rounded, in_8_bits
from ptekit.rewrites.editing import add_call, add_constant, constant_value, replace_with

aten = torch.ops.aten

# A smaller table is not worth the three extra operations.
LEAST_ELEMENTS = 1 << 16


def large_tables(module: fx.GraphModule) -> dict[fx.Node, Tensor]:
    """Give the float tables that are only ever looked up."""
    looked_up = (x for x in module.graph.nodes if {user.target for user in x.users} == {aten.embedding.default})
    weights = {table: constant_value(module, table) for table in looked_up}
    return {
        x: own
        for x, own in weights.items()
        if own is not None and own.is_floating_point() and own.numel() >= LEAST_ELEMENTS
    }


def quantize_embeddings(
    module: fx.GraphModule, keep_float: Collection[int], rounding: Callable[[Tensor], Rounded | None] = in_8_bits
) -> None:
    """The rows are looked up and then scaled, which needs none of the runtime's quantized kernels."""
    for table, weight in large_tables(module).items():
        if any(origin(lookup) in keep_float for lookup in table.users) or not (rounded := rounding(weight)):
            continue
        steps, scales = rounded.steps, rounded.scales
        if rounded.bits == 4:  # The bytes that XNNPACK stores for a tied layer, so that the file holds them once.
            steps, scales = (steps[:, 1::2] + 8).byte() << 4 | (steps[:, ::2] + 8).byte(), scales.bfloat16()
        stored = [add_constant(module, x, table) for x in (steps, scales)]
        for lookup in list(table.users):
            if rounded.factors is not None:
                scaled = add_call(lookup.next, aten.mul.Tensor, lookup, add_constant(module, rounded.factors, lookup))
                lookup.replace_all_uses_with(scaled, partial(is_not, scaled))
            arguments = {"steps": stored[0], "scales": stored[1], "ids": lookup.args[1], "dtype": weight.dtype}
            replace_with(lookup, _rows_of_4_bits if rounded.bits == 4 else _rows_of_8_bits, arguments)
    module.graph.eliminate_dead_code()


def _rows_of_8_bits(steps: Tensor, scales: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return functional.embedding(ids, steps).to(dtype) * functional.embedding(ids, scales)


def _rows_of_4_bits(steps: Tensor, scales: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    pairs, groups = (functional.embedding(ids.reshape(-1), x).to(dtype) for x in (steps, scales))
    pairs = pairs.reshape(-1, 1)
    high = (pairs * (1 / 16)).floor()
    values = torch.cat([pairs - high * 16.0, high], 1).reshape(-1, GROUP) - 8.0
    return (values * groups.reshape(-1, 1)).reshape(*ids.shape, 2 * steps.shape[1])
