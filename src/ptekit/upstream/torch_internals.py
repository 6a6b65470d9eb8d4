"""Facts about operators that torch keeps under private names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.serde import serialize
from torch._higher_order_ops.scan import scan_op
from torch._library.custom_ops import OPDEFS
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


def largest(size: Any) -> int:
    """Give the most that a size can be."""
    return size if isinstance(size, int) else int(size.node.shape_env.bound_sympy(size.node.expr).upper)


def fake_result(mode: Any, operator: Any, args: Sequence[Any]) -> Any:
    """Without the Python dispatcher, some operators turn a dynamic size into a constant."""
    with mode, enable_python_dispatcher():
        return operator(*args)


def depends_on_values(number: Any) -> bool:
    """Tell whether a number comes from a tensor's values, as that of `item()` does, and not only from sizes."""
    return isinstance(number, torch.SymInt | torch.SymFloat) and number.node.hint is None


def limit(size: Any, most: int) -> None:
    """torch.export applies a `Dim.DYNAMIC`'s maximum only after tracing."""
    if not isinstance(size, int) and size.node.expr.is_Symbol:
        size.node.shape_env.constrain_symbol_range(size.node.expr, 0, most)


def loop(body: Callable[..., list[Tensor]], carried: list[Tensor], rows: list[Tensor], fixed: Sequence[Tensor]) -> Any:
    """`body(*carried, *one_of_each_rows, *fixed)` gives the new carried values, and then what is to be stacked."""
    return scan_op(body, carried, rows, tuple(fixed))


def serializing_rounding() -> AbstractContextManager[Any]:
    """The runtime can round a size up, but torch's archive does not list that among the operators on sizes."""
    return patch.object(serialize, "_SYM_OPS", serialize._SYM_OPS | {math.ceil})


def is_foreign(node: fx.Node) -> bool:
    """Tell whether the operator comes from a library other than PyTorch's own and ours."""
    own = ("aten", "prims", "quantized_decomposed", "torchao", "ptekit")
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace not in own


def python_kernel(operator: Any) -> Callable[..., Any] | None:
    """Give the function that a library defined its operator by, if that may be written with other operators."""
    if operator._can_decompose():
        return operator.decompose  # type: ignore[no-any-return]
    return getattr(OPDEFS.get(operator.name()), "_init_fn", None)


def is_random(node: fx.Node) -> bool:
    """Torch's tag is also on dropout and attention that are switched off."""
    if not is_aten(node) or torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    own = named_arguments(node)
    chance = own.get("dropout_p", own.get("dropout", own.get("p") if "train" in own else 1))
    return own.get("train", own.get("training")) is not False and chance != 0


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
    return holds_a_graph(node)


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_plain(node: fx.Node) -> bool:
    """Tell whether the node's result follows from its inputs' shapes, with no subgraph, state or foreign code."""
    if node.op != "call_function":
        return node.op in ("placeholder", "get_attr", "output")
    return _is_plain_target(node.target) and not free_unbacked_symbols(_numbers(node.meta.get("val")))


@cache
def _is_plain_target(operator: Any) -> bool:
    if not is_operator(operator):
        return getattr(operator, "__module__", None) in ("_operator", "math", "builtins", "torch")
    is_known = operator.namespace in ("aten", "quantized_decomposed", "ptekit", "EDGE_DO_NOT_DECOMP")
    return is_known and not operator._schema.is_mutable and torch.Tag.data_dependent_output not in operator.tags


def _numbers(value: Any) -> list[Any]:
    """Give the symbolic numbers in a node's value, or in its shape."""
    if isinstance(value, list | tuple):
        return [number for part in value for number in _numbers(part)]
    return [x for x in getattr(value, "shape", [value]) if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)]


def holds_a_graph(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def schema_text(operator: Any) -> str:
    return str(operator._schema)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Give every argument of an operator under its name in the schema, defaults included."""
    assert isinstance(node.target, torch._ops.OpOverload)
    schema = node.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False))
    return {argument.name: argument.default_value for argument in schema} | given | dict(node.kwargs)
