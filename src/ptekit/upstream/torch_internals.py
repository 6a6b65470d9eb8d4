"""Facts about operators that torch keeps under private names."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx


def is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"


def is_pure_aten(node: fx.Node) -> bool:
    """Tell whether the same inputs always give the same result, with no other effect."""
    return (
        is_aten(node)
        and not node.is_impure()
        and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
    )


def may_mutate(node: fx.Node) -> bool:
    """Tell whether the node writes into a tensor, or holds a subgraph that might."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def schema_text(operator: Any) -> str:
    return str(operator._schema)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Give every argument of an operator under its name in the schema, defaults included."""
    assert isinstance(node.target, torch._ops.OpOverload)
    schema = node.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False))
    return {argument.name: argument.default_value for argument in schema} | given | dict(node.kwargs)
