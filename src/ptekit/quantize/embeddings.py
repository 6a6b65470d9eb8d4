"""Store the embedding tables that a quantizer left in float as int8, with a scale for each row."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from ptekit.nodes import origin
from ptekit.rewrites.editing import add_constant, constant_value

aten = torch.ops.aten

# A smaller table is not worth the three extra operations.
LEAST_ELEMENTS = 1 << 16


def large_tables(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """Give the float tables that are only ever looked up."""
    looked_up = (x for x in module.graph.nodes if {user.target for user in x.users} == {aten.embedding.default})
    weights = {table: constant_value(module, table) for table in looked_up}
    return {
        x: own
        for x, own in weights.items()
        if own is not None and own.is_floating_point() and own.numel() >= LEAST_ELEMENTS
    }


def quantize_embeddings(module: fx.GraphModule, keep_float: Collection[int]) -> None:
    """The rows are looked up and then scaled, which needs none of the runtime's quantized kernels."""
    for table, weight in large_tables(module).items():
        if any(origin(lookup) in keep_float for lookup in table.users):
            continue
        scales = (weight.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(weight.dtype).tiny)
        stored = [add_constant(module, x, table) for x in ((weight / scales).round().to(torch.int8), scales)]
        for lookup in list(table.users):
            with module.graph.inserting_before(lookup):
                steps, scale = (module.graph.call_function(aten.embedding.default, (x, lookup.args[1])) for x in stored)
                wide = module.graph.call_function(aten.to.dtype, (steps, weight.dtype))
            for new in (steps, scale, wide):
                new.meta.update(lookup.meta)
            lookup.target, lookup.args, lookup.kwargs = aten.mul.Tensor, (wide, scale), {}
    module.graph.eliminate_dead_code()
