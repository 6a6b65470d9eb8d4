"""Write `hardtanh(0, 6)`, which is how `nn.ReLU6` exports, as `relu6`.

MediaTek's quantizer fuses only that with the layer before it. Otherwise the range goes to values that are then clipped.
"""

from __future__ import annotations

import torch
from torch import fx

aten = torch.ops.aten


def hardtanh_to_relu6(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target in (aten.hardtanh.default, aten.clamp.default) and node.args[1:] == (0, 6):
            node.meta["stands_for"] = node.target.name()
            node.target, node.args = aten.relu6.default, node.args[:1]
