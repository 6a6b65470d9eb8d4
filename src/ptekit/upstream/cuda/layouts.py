"""Lay tensors out so that the GPU does not spend launches on copying them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._inductor import config as inductor
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.nodes import operator_name, state_writes
from ptekit.rewrites.editing import value_of
from ptekit.upstream.cuda.projections import merge_projections

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = ("aten::conv2d", "aten::conv3d")
_VIEWS = {
    "aten::view_copy": aten.reshape.default,
    "aten::permute_copy": aten.permute.default,
    "aten::transpose_copy.int": aten.transpose.int,
    "aten::t_copy": aten.t.default,
    "aten::expand_copy": aten.expand.default,
    "aten::unsqueeze_copy": aten.unsqueeze.default,
    "aten::squeeze_copy.dim": aten.squeeze.dim,
    "aten::squeeze_copy.dims": aten.squeeze.dims,
    "aten::slice_copy.Tensor": aten.slice.Tensor,
    "aten::select_copy.int": aten.select.int,
    "aten::split_copy.Tensor": aten.split.Tensor,
    "aten::split_with_sizes_copy": aten.split_with_sizes.default,
    "aten::unbind_copy.int": aten.unbind.int,
    "aten::unfold_copy": aten.unfold.default,
    "aten::diagonal_copy": aten.diagonal.default,
    "aten::alias_copy": aten.alias.default,
}


def choose_layouts(module: fx.GraphModule) -> None:
    strided = [node for node in module.graph.nodes if operator_name(node).startswith("aten::as_strided")]
    if not all(map(_changes_nothing, strided)):
        return  # Its result depends on the layout.
    for node in strided:
        node.target, node.args = aten.alias.default, node.args[:1]
    _restore_views(module)
    merge_projections(module)
    _store_channels_last(module)
    _return_contiguous(module.graph)
    module.recompile()


def fusing_into_convolutions() -> AbstractContextManager[object]:
    """Let the bias, the activation and the residual run inside a channels-last convolution's kernel.

    That kernel loops over axes in their logical order. Inductor reorders all other loops by stride, and then finds
    that the two do not match.
    """
    stock = ir.ComputedBuffer.simplify_and_reorder

    def simplify_and_reorder(buffer: ir.ComputedBuffer, *args: Any, **kwargs: Any) -> Any:
        with inductor.patch(pick_loop_orders=False) if _follows_convolution(buffer) else nullcontext():
            return stock(buffer, *args, **kwargs)

    return patch.object(ir.ComputedBuffer, "simplify_and_reorder", simplify_and_reorder)


def _follows_convolution(buffer: ir.ComputedBuffer) -> bool:
    if buffer.get_reduction_type() or len(buffer.get_size()) not in _CHANNELS_LAST:
        return False
    accesses = buffer.get_read_writes()
    written = {write.index for write in accesses.writes}
    sources = (
        V.graph.try_get_buffer(x.name) for x in accesses.reads if isinstance(x, MemoryDep) and x.index in written
    )
    return any(isinstance(x, ir.TemplateBuffer) and list(x.get_size()) == list(buffer.get_size()) for x in sources)


def _changes_nothing(node: fx.Node) -> bool:
    """Global pooling of a channels-last tensor ends in an `as_strided` that touches only its axes of size 1."""
    if operator_name(node) not in ("aten::as_strided", "aten::as_strided_copy") or node.kwargs or len(node.args) != 3:
        return False
    x, sizes, strides = value_of(node.args)
    return len(sizes) == x.ndim and all(
        statically_known_true(size == own) and (statically_known_true(size == 1) or statically_known_true(step == gap))
        for size, step, own, gap in zip(sizes, strides, x.shape, x.stride(), strict=True)
    )


def _restore_views(module: fx.GraphModule) -> None:
    """The edge dialect has only copies. Each would be a launch, and some of them make dynamic sizes static."""
    state = state_writes(module.graph)
    for node in module.graph.nodes:
        name = node.target.name() if hasattr(node.target, "name") else ""
        if name in _VIEWS and node.args[0] not in state:
            node.target = _VIEWS[name]


def _store_channels_last(module: fx.GraphModule) -> None:
    """Inductor prefers that layout, and would convert each weight on every call."""
    for node in module.graph.find_nodes(op="get_attr"):
        if (
            "." not in node.target
            and node.users
            and all(operator_name(x) in _CONVOLUTIONS and x.args[1] is node for x in node.users)
        ):
            weight = getattr(module, node.target)
            delattr(module, node.target)
            # Another method may hold the same weight in the usual layout, and one name stands for one set of bytes.
            node.target += "_channels_last"
            setattr(module, node.target, _like(weight, weight.contiguous(memory_format=_CHANNELS_LAST[weight.ndim])))
            node.meta["val"] = node.meta["val"].contiguous(memory_format=_CHANNELS_LAST[weight.ndim])


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(new, requires_grad=False) if isinstance(old, torch.nn.Parameter) else torch.nn.Buffer(new)


def _return_contiguous(graph: fx.Graph) -> None:
    """The runtime takes any other output through host memory, and gives up its CUDA graph."""
    output = graph.output_node()
    for node in output.all_input_nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            with graph.inserting_before(output):
                copy = graph.call_function(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})
            copy.meta["val"] = value
            output.replace_input_with(node, copy)
