"""Find the inputs that a model only hashes. Any 64-bit value is valid there, and many back ends keep 32 bits."""

from __future__ import annotations

import numpy as np
import torch
from torch import fx

from ptekit.graph import Graph
from ptekit.nodes import operator_name
from ptekit.tensors import Tensors, tensors_in

_REMAINDERS = ("aten::remainder", "aten::fmod")


def with_large_ids(graph: Graph) -> Tensors | None:
    """Give the example with large values in those inputs, if there are any."""
    rng, nodes = np.random.default_rng(5), graph.module.graph.find_nodes(op="placeholder")
    hashed = [x.dtype is torch.int64 and _is_only_hashed(node) for node, x in zip(nodes, graph.example, strict=True)]
    if not any(hashed):
        return None
    pairs = zip(graph.example, hashed, strict=True)
    return tuple(torch.as_tensor(rng.integers(1 << 62, size=x.shape)) if is_id else x for x, is_id in pairs)


def _is_only_hashed(source: fx.Node) -> bool:
    """Its values pass through integer arithmetic alone, to a remainder or else to a comparison."""
    waiting, seen, is_hashed = [source], {source}, False
    while waiting:
        for user in (node := waiting.pop()).users.keys() - seen:
            dtypes = {x.dtype for x in tensors_in(user.meta.get("val"))} - {torch.bool}
            if user.op == "output" or not dtypes <= {torch.int64}:
                return False
            if operator_name(user) in _REMAINDERS and user.args[0] is node:
                is_hashed = True
            elif dtypes:
                waiting.append(user)
                seen.add(user)
    return is_hashed
