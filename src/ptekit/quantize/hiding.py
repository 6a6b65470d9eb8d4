"""Keep operations in float with any quantizer, by giving them names that it does not know.

Few quantizers can be told to skip a node, and those know it by a name that their own passes may change.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import fx

from ptekit.nodes import origin
from ptekit.upstream.torch_internals import is_aten, may_mutate, schema_text

_LIBRARY = torch.library.Library("ptekit_float", "DEF")
_originals: dict[Any, Any] = {}


def hide(module: fx.GraphModule, origins: Collection[int]) -> None:
    for node in module.graph.nodes:
        if origin(node) in origins and is_aten(node) and not may_mutate(node):
            node.target = _double_of(node.target)
            # Quantizers also find operations by the module or function that they came from.
            for key in ("source_fn_stack", "torch_fn"):
                node.meta.pop(key, None)
    module.recompile()


def reveal(module: fx.GraphModule) -> None:
    for node in filter(is_hidden, module.graph.nodes):
        node.target = _originals[node.target]
    module.recompile()


def is_hidden(node: fx.Node) -> bool:
    return node.target in _originals


@cache
def _double_of(operator: Any) -> Any:
    name = f"operator{len(_originals)}"
    # Marks such as the `(a)` of `Tensor(a)` say that a result is a view, which an operator of ours may not claim.
    _LIBRARY.define(name + re.sub(r"Tensor\([^)]*\)", "Tensor", "(" + schema_text(operator).partition("(")[2]))
    _LIBRARY.impl(name, operator, "CompositeExplicitAutograd")
    double = getattr(torch.ops.ptekit_float, name).default
    _originals[double] = operator
    return double
