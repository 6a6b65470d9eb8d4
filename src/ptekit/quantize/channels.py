"""The channels of a convolution or a linear layer."""

from __future__ import annotations

from torch import Tensor, fx

from ptekit.nodes import is_layer


def has_rows(node: fx.Node) -> bool:
    """Tell whether the node is a layer whose weight has a row for each output channel."""
    return is_layer(node) and "transpose" not in str(node.target) and "convolution" not in str(node.target)


def by_channel(layer: fx.Node, x: Tensor) -> Tensor:
    """Give the layer's input or output with a row for each channel."""
    axis = 1 - layer.args[1].meta["val"].ndim  # type: ignore[union-attr]
    return x.movedim(axis, 0).reshape(x.shape[axis], -1).float()
