"""Graph rewrites. Each edits a private copy of the graph and, narrower types aside, leaves its results as they were."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import fx

from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.graph import Graph
from ptekit.nodes import state_writes
from ptekit.rewrites.attention import batched_attention, bounded_attention, fused_attention, plain_attention
from ptekit.rewrites.batch_norm import fold_batch_norm
from ptekit.rewrites.caches import cache_as_buffers
from ptekit.rewrites.clamps import merge_clamps
from ptekit.rewrites.constants import fold_constants
from ptekit.rewrites.convolution import dense_convolution
from ptekit.rewrites.depthwise import split_depthwise
from ptekit.rewrites.duplicates import merge_duplicates
from ptekit.rewrites.half import to_bfloat16, to_float32, to_half
from ptekit.rewrites.linear import matmul_to_linear
from ptekit.rewrites.no_ops import drop_no_ops
from ptekit.rewrites.operators import runtime_operators
from ptekit.rewrites.pointwise import linear_to_convolution
from ptekit.rewrites.relu6 import hardtanh_to_relu6
from ptekit.rewrites.rolls import roll_as_slices
from ptekit.rewrites.selections import select_early
from ptekit.rewrites.sizes import fixed_ranks, sizes_as_tensors
from ptekit.rewrites.transposes import cancel_transposes
from ptekit.rewrites.unfold import unfold_weights

REWRITES: dict[str, Callable[[fx.GraphModule], None]] = {
    function.__name__: function
    for function in (
        batched_attention,
        bounded_attention,
        cache_as_buffers,
        cancel_transposes,
        dense_convolution,
        drop_no_ops,
        fixed_ranks,
        fold_batch_norm,
        fold_constants,
        fused_attention,
        hardtanh_to_relu6,
        linear_to_convolution,
        matmul_to_linear,
        merge_clamps,
        merge_duplicates,
        plain_attention,
        roll_as_slices,
        runtime_operators,
        select_early,
        sizes_as_tensors,
        split_depthwise,
        to_bfloat16,
        to_float32,
        to_half,
        unfold_weights,
    )
}


def rewrite(graph: Graph, names: Sequence[str]) -> Graph:
    graph = graph.fork()
    for name in names:
        if name not in REWRITES:
            raise PtekitError(f"the plan names the unknown rewrite {name!r}. {did_you_mean(name, REWRITES)}")
        with explained(f"the rewrite {name} failed", "Pass a --plan that leaves it out."):
            REWRITES[name](graph.module)
            graph.module.graph.eliminate_dead_code()
    graph = replace(graph, state=tuple(buffer.target for buffer in state_writes(graph.module.graph)))
    return graph.fork()  # A copy holds only the tensors that are still used.
