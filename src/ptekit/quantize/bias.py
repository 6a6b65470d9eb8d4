"""A bias is stored in int32, in steps of the input's scale times the weight's. Two things go wrong with that."""

from __future__ import annotations

import torch
from torch import fx

from ptekit.nodes import is_layer
from ptekit.rewrites.editing import add_constant, constant_value

# A quarter of the range, since the products are added to the bias in the same 32 bits.
_MOST_STEPS = 2**29


def separate_biases(module: fx.GraphModule) -> None:
    """Each call of a layer has its own input scale, so it needs its own copy of the bias."""
    for node in module.graph.nodes:
        source = node.args[2] if is_layer(node) and len(node.args) > 2 else None
        if (bias := constant_value(module, source)) is not None and len(source.users) > 1:  # type: ignore[union-attr]
            node.update_arg(2, add_constant(module, bias.clone(), node))


def make_room_for_biases(observed: fx.GraphModule) -> None:
    """With tiny weights, or 16 bits on both sides, the bias would be cut off. Coarser weights cost next to nothing."""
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
