"""Torch's own decompositions, beyond those that lowering uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx


def simplified(module: fx.GraphModule, values: Sequence[Any]) -> fx.GraphModule:
    """Go to the core operators, one step further, and then from torch's own primitives back to ATen's."""
    core: Any = torch.export.default_decompositions().materialize()
    module = make_fx(module, core)(*values)
    further = {op: decomposition_table[op] for op in _operators(module) if op in decomposition_table and not op.is_view}
    module = make_fx(module, further)(*values)
    return make_fx(module, {op: op.impl_aten for op in _operators(module) if op.namespace == "prims"})(*values)


def _operators(module: fx.GraphModule) -> set[Any]:
    return {node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
