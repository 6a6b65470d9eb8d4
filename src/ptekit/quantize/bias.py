"""Keep biases within int32.

A bias is stored in steps of the input's scale times the weight's. In a channel with tiny weights, or with 16 bits on
both sides, those steps are so fine that the bias is cut off. Coarser weights there cost next to nothing.
"""

from __future__ import annotations

import torch
from torch import fx

from ptekit.rewrites.editing import constant_value

# A quarter of the range, since the products are added to the bias in the same 32 bits.
_MOST_STEPS = 2**29


def make_room_for_biases(observed: fx.GraphModule) -> None:
    from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, MinMaxObserver, PerChannelMinMaxObserver

    for node in observed.graph.find_nodes(op="call_module"):
        derived, bias = observed.get_submodule(node.target), constant_value(observed, node.args[0])
        if not isinstance(derived, DerivedObserverOrFakeQuantize) or bias is None or derived.dtype != torch.int32:
            continue
        weights = derived.obs_or_fqs[-1]
        if not isinstance(weights, MinMaxObserver | PerChannelMinMaxObserver):
            continue
        excess = bias.abs() / (derived.calculate_qparams()[0] * _MOST_STEPS)
        excess = excess if excess.shape == weights.max_val.shape else excess.max()
        if (excess > 1).any():
            reach = (weights.calculate_qparams()[0] * excess).reshape(weights.max_val.shape)
            reach = reach * (weights.quant_max - weights.quant_min) / 2
            weights.min_val.copy_(torch.where(excess > 1, -reach, weights.min_val))
            weights.max_val.copy_(torch.where(excess > 1, reach, weights.max_val))
