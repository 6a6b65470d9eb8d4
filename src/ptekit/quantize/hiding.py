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

from ptekit.nodes import is_integer_arithmetic, origin
from ptekit.upstream.torch_internals import is_aten, may_mutate, named_arguments, schema_text

_LIBRARY = torch.library.Library("ptekit_float", "DEF")
# Quantizers also find operations by the module or function that they came from.
_PROVENANCE = ("source_fn_stack", "torch_fn", "nn_module_stack")
_PUT_ASIDE = "ptekit_provenance"


def _loop(*args: Any) -> Any:
    return torch.ops.higher_order.scan(*args)


_originals: dict[Any, Any] = {_loop: torch.ops.higher_order.scan}


def hide(module: fx.GraphModule, origins: Collection[int]) -> None:
    """Loops always are. Their weights are inputs of the body, which torchao would quantize on every step.

    So is integer arithmetic, which some quantizers would round or turn into float.
    """
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.scan:
            node.target = _loop
        elif (origin(node) in origins or is_integer_arithmetic(node)) and is_aten(node) and not may_mutate(node):
            numbers = frozenset(name for name, argument in named_arguments(node).items() if _is_number(argument))
            node.target = _double_of(node.target, numbers)
            node.meta[_PUT_ASIDE] = {key: node.meta.pop(key) for key in _PROVENANCE if key in node.meta}
    module.recompile()


def reveal(module: fx.GraphModule, origins: Collection[int] | None = None) -> None:
    """By default, all."""
    for node in [x for x in module.graph.nodes if is_hidden(x) and (origins is None or origin(x) in origins)]:
        node.target = _originals[node.target]
        node.meta.update(node.meta.pop(_PUT_ASIDE, {}))
    module.recompile()


def is_hidden(node: fx.Node) -> bool:
    return node.target in _originals


def _is_number(argument: Any) -> bool:
    value = argument.meta.get("val") if isinstance(argument, fx.Node) else argument
    return isinstance(value, int | float | complex | torch.SymInt | torch.SymFloat)


@cache
def _double_of(operator: Any, numbers: frozenset[str]) -> Any:
    # Only ATen's own operators may return a view, as in `Tensor(a)`, or take a number for a tensor.
    signature = re.sub(r"Tensor\([^)]*\)", "Tensor", "(" + schema_text(operator).partition("(")[2])
    signature = re.sub(
        r"Tensor (\w+)", lambda found: f"Scalar {found[1]}" if found[1] in numbers else found[0], signature
    )
    name = f"operator{len(_originals)}"
    _LIBRARY.define(name + signature)
    _LIBRARY.impl(name, operator, "CompositeExplicitAutograd")
    double = getattr(torch.ops.ptekit_float, name).default
    _originals[double] = operator
    return double
