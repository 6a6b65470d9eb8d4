"""Facts about operators that torch keeps under private names."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

SIZE_FUNCTIONS = {"sqrt": torch._sym_sqrt, "log2": torch._sym_log2}  # type: ignore[attr-defined]
"""The functions of `math` that the tracer can follow on a dynamic size."""


def largest(size: Any) -> int:
    """Give the most that a size can be."""
    return size if isinstance(size, int) else int(size.node.shape_env.bound_sympy(size.node.expr).upper)


def limit(size: Any, most: int) -> None:
    """torch.export applies a `Dim.DYNAMIC`'s maximum only after tracing."""
    if not isinstance(size, int) and size.node.expr.is_Symbol:
        size.node.shape_env.constrain_symbol_range(size.node.expr, 0, most)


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
