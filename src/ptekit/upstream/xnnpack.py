"""Adjustments to ExecuTorch's XNNPACK lowering."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.operators.node_visitor import _node_visitor_dict
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.generic_node_configs import MeanDimConfig, SliceCopyConfig, why
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.utils import PERM_NCHW_TO_NHWC
from executorch.exir.backend.utils import is_shape_dynamic
from torch import fx
from torch.export import ExportedProgram

from ptekit.nodes import is_conversion, is_dequantize, operator_name

_BATCH_NORMS = {"aten::native_batch_norm", "aten::_native_batch_norm_legit_no_training"}
# Each of these passes changes a partition only if it holds one of these operators.
PASS_TRIGGERS = {
    "RewriteFp16SiluPass": {"aten::silu"},
    "ConvertToUpsampleBilinear2d": {"aten::upsample_bilinear2d"},
    "ConvertToLinearPass": {"aten::addmm", "aten::mm", "aten::bmm"},
    "ConvertToSDPAPass": {"aten::expand_copy"},
    "FuseBatchNormPass": _BATCH_NORMS,
    "DecomposeBatchNorm": _BATCH_NORMS,
    "FuseActivationPass": {"aten::relu", "aten::hardtanh"},
    "DecomposeConcatenate": {"aten::cat"},
    "RemoveGetItemPass": {"getitem"},
    "Conv1dUnsqueezePass": {"aten::convolution", *_BATCH_NORMS},
    "PReLUReshapePass": {"aten::_prelu_kernel", "aten::prelu"},
}


def without_idle_passes() -> AbstractContextManager[Any]:
    """Every pass retraces every partition even if it changes nothing, and two spend seconds on building patterns."""
    stock = xnnpack_preprocess.XNNPACKPassManager

    def choosy(program: ExportedProgram, passes: Any = None) -> Any:
        manager = stock(program, passes)
        present = {operator_name(node) for node in program.graph.nodes if node.op == "call_function"}
        manager.passes = [kind for kind in manager.passes if present & PASS_TRIGGERS.get(kind.__name__, present)]
        return manager

    return patch.object(xnnpack_preprocess, "XNNPACKPassManager", choosy)


def half_convolution_weights() -> AbstractContextManager[Any]:
    """ExecuTorch widens float16 convolution weights to float32 in the file, although XNNPACK takes them as they are."""
    visitor = _node_visitor_dict["aten.convolution.default"]
    stock = visitor.define_tensor

    def as_stored(self: Any, tensor: fx.Node, *args: Any, **kwargs: Any) -> Any:
        is_transposed = any(operator_name(user) == "aten::convolution" and user.args[6] for user in tensor.users)
        if tensor.meta["val"].dtype == torch.float16 and not is_transposed:  # Those it takes only in float32.
            kwargs["force_fp32"] = False
        return stock(self, tensor, *args, **kwargs)

    return patch.object(visitor, "define_tensor", as_stored)


class _SafeMeanConfig(MeanDimConfig):  # type: ignore[misc]
    """XNNPACK's quantized mean spoils some rows once the batch has grown, and not always, so a check can miss it."""

    def check_constraints(self, node: fx.Node, ep: ExportedProgram) -> bool:
        if is_dequantize(node.all_input_nodes[0]) and is_shape_dynamic(node):
            why(node, reason="XNNPACK's int8 mean is unreliable with a dynamic batch")
            return False
        return bool(super().check_constraints(node, ep))


class _DynamicSliceConfig(SliceCopyConfig):  # type: ignore[misc]
    """ExecuTorch refuses any dynamic size, although XNNPACK only needs the sliced axis to be fixed."""

    def check_constraints(self, node: fx.Node, ep: ExportedProgram) -> bool:
        source = node.all_input_nodes[0]
        own: dict[str, Any] = dict(zip(("axis", "start", "end", "step"), node.args[1:], strict=False))
        if not is_shape_dynamic(node) or is_conversion(source):
            return bool(super().check_constraints(node, ep))
        if not isinstance(size := source.meta["val"].shape[own.get("axis", 0)], int):
            why(node, reason="XNNPACK cannot slice a dynamic axis")
            return False
        is_plain = "axis" in own and own.get("step", 1) == 1 and not node.kwargs and len(node.all_input_nodes) == 1
        return is_plain and (own.get("start") or 0) >= -size and bool(self.check_common_constraints(node, ep))


def slicing_dynamic_shapes() -> AbstractContextManager[Any]:
    """To XNNPACK, a size of 0 means all of that axis."""
    visitor = _node_visitor_dict["aten.slice_copy.Tensor"]
    stock = visitor.define_node

    def define_node(self: Any, node: fx.Node, graph: Any, *args: Any) -> None:
        stock(self, node, graph, *args)
        shape, written = node.meta["val"].shape, graph.xnodes[-1].xnode_union
        axes = PERM_NCHW_TO_NHWC if "XNN_NHWC_NODE" in node.meta else range(len(shape))
        written.sizes = [shape[axis] if isinstance(shape[axis], int) else 0 for axis in axes]

    return patch.object(visitor, "define_node", define_node)


def partitioner_configs() -> list[Any]:
    ours = {MeanDimConfig: _SafeMeanConfig, SliceCopyConfig: _DynamicSliceConfig}
    return [ours.get(config, config) for config in ALL_PARTITIONER_CONFIGS]


class SelectivePartitioner(XnnpackPartitioner):  # type: ignore[misc]
    """The stock partitioner can leave out whole operators, but not single nodes."""

    _withheld: frozenset[fx.Node] = frozenset()

    def withhold(self, nodes: Sequence[fx.Node]) -> None:
        self._withheld = frozenset(nodes)

    def get_matched_nodes_from_configs(self, ep: ExportedProgram) -> list[list[fx.Node]]:
        with ExitStack() as stack:
            for config in self.target_partitioner_configs.values() if self._withheld else ():
                stack.enter_context(patch.object(config, "get_partition", partial(self._group, config.get_partition)))
            return list(super().get_matched_nodes_from_configs(ep))

    def _group(self, stock: Any, node: fx.Node, ep: ExportedProgram) -> list[fx.Node]:
        group = [] if node in self._withheld else stock(node, ep)
        rest = [member for member in group if member not in self._withheld]
        # A float layer can do without the activation that it would fuse. An integer one would lose its output's range.
        return rest if len(rest) == len(group) or not any(map(is_conversion, group)) else []
