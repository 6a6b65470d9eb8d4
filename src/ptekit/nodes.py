"""Facts about a graph's nodes, and the marks by which an operation is recognised after any pass."""

from __future__ import annotations

import math
import operator
import os
import re
from traceback import FrameSummary
from typing import TYPE_CHECKING, Any

from ptekit.errors import model_frame, model_line

if TYPE_CHECKING:
    from torch import fx

PROVENANCE = ("nn_module_stack", "stack_trace", "custom")
"""The keys of a node's meta that say where it came from."""
# Export, serialization, decomposition and ExecuTorch's passes all carry `meta["custom"]` along.
_ORIGIN = "ptekit_origin"
# Which argument's last axis a matrix product sums over.
_PRODUCTS = {"aten::linear": 0, "aten::mm": 0, "aten::bmm": 0, "aten::matmul": 0, "aten::addmm": 1}


def operator_name(node: fx.Node) -> str:
    """Name the operator without its overload, as in `aten::linear`."""
    name = getattr(node.target, "name", None)
    return str(name() if callable(name) else getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_integer_arithmetic(node: fx.Node) -> bool:
    is_arithmetic = operator_name(node) in ("aten::add", "aten::sub", "aten::mul", "aten::div")
    return is_arithmetic and str(getattr(node.meta.get("val"), "dtype", "")) in ("torch.int32", "torch.int64")


def module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else ""


def source_line(node: fx.Node) -> str | None:
    """Give the file, number and text of the line of the user's code that made the node."""
    return model_line(_frames(node))


def source_place(node: fx.Node) -> str | None:
    """The same without the folder and the text, for what travels inside a file."""
    frame = model_frame(_frames(node))
    return frame and f"{os.path.basename(frame.filename)}:{frame.lineno}"


def _frames(node: fx.Node) -> list[FrameSummary]:
    found = re.findall(r'File "(.+)", line (\d+), in (.+)', node.meta.get("stack_trace") or "")
    return [FrameSummary(file, int(number), function) for file, number, function in found]


def state_writes(graph: fx.Graph) -> dict[Any, fx.Node]:
    """Give each buffer that the graph updates, and the node that does so."""
    return {node.args[0]: node for node in graph.nodes if _is_write(node)}


def is_written(node: fx.Node) -> bool:
    return any(_is_write(user) and user.args[0] is node for user in node.users)


def _is_write(node: fx.Node) -> bool:
    return node.op == "call_function" and operator_name(node) == "aten::copy_"


def is_conversion(node: fx.Node) -> bool:
    """Tell whether the node quantizes, dequantizes, or chooses the scale for that."""
    namespace, _, name = operator_name(node).partition("::")
    is_ours = namespace in ("quantized_decomposed", "torchao")
    return node.op == "call_function" and is_ours and name.startswith(("quantize", "dequantize", "choose_qparams"))


def is_dequantize(node: fx.Node) -> bool:
    return is_conversion(node) and "::dequantize" in operator_name(node)


def is_layer(node: fx.Node) -> bool:
    """Tell whether the node is a convolution or a linear layer, whose arguments begin with input, weight and bias."""
    return operator_name(node).startswith(("aten::conv", "aten::linear"))


def is_scale(node: fx.Node) -> bool:
    """Tell whether the node only prepares a scale or a zero point."""
    return all(is_conversion(user) and user.args[0] is not node for user in node.users)


def is_operation(node: fx.Node) -> bool:
    """Tell whether the node computes tensors, as opposed to sizes or a part of a tuple."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    value = node.meta.get("val")
    return any(hasattr(x, "shape") for x in (value if isinstance(value, list | tuple) else [value]))


def work(node: fx.Node) -> int:
    """Estimate the arithmetic: the multiplications of a product, and one step for each element of anything else."""
    name = operator_name(node)
    if name in _PRODUCTS:
        return elements(node) * _shape(node.args[_PRODUCTS[name]])[-1]
    if is_layer(node):
        is_transposed = node.args[6] if name == "aten::convolution" else "transpose" in name
        return elements(node.args[0] if is_transposed else node) * math.prod(_shape(node.args[1])[1:])
    return elements(node)


def elements(node: Any) -> int:
    return math.prod(_shape(node))


def _shape(node: Any) -> list[int]:
    """Dynamic axes count at the example's size."""
    value = node.meta["val"]
    shape = getattr(value[0] if isinstance(value, list | tuple) else value, "shape", ())
    return [size if isinstance(size, int) else size.node.hint or 1 for size in shape]


def mark_origins(*graphs: fx.Graph) -> list[fx.Node]:
    """Number the operations, and return them in that order."""
    operations = [node for graph in graphs for node in graph.nodes if is_operation(node) and not is_conversion(node)]
    for number, node in enumerate(operations):
        _mark(node, number)
    return operations


def origin(node: fx.Node) -> int | None:
    """Give the number of the operation that this node is, or is a part of."""
    if node.op != "call_function" or is_conversion(node):
        return None
    number: int | None = node.meta.get("custom", {}).get(_ORIGIN)
    return number


def restore_origins(graph: fx.Graph) -> None:
    """Mark the nodes that a vendor's pass made without a mark. They stand where the operation that they replace did."""
    present = {origin(node) for node in graph.nodes}
    latest = -1
    for node in graph.nodes if present != {None} else ():
        if (number := origin(node)) is not None:
            latest = number
        elif is_operation(node) and not is_conversion(node) and not is_scale(node):
            _mark(node, latest + 1 if latest < 0 or latest + 1 not in present else latest)


def _mark(node: fx.Node, number: int) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), _ORIGIN: number}
