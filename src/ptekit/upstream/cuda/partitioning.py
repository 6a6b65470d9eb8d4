"""CudaPartitioner takes every operation whole. This one can leave some on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from executorch.backends.aoti import aoti_partitioner
from executorch.backends.cuda.cuda_partitioner import CudaPartitioner
from torch import fx
from torch._export.utils import _is_cia_op
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

aten = torch.ops.aten

_FUSED_OR_TILED = (
    aten.conv2d.default,
    aten.conv3d.default,
    aten.linear.default,
    aten.scaled_dot_product_attention.default,
)
_TAG = "delegation_tag"


class SelectivePartitioner(CudaPartitioner):  # type: ignore[misc]
    _withheld: frozenset[fx.Node] = frozenset()

    def withhold(self, nodes: Sequence[fx.Node]) -> None:
        self._withheld = frozenset(nodes)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        """Once on the GPU, a composite such as `lstm_cell` would pick a kernel of libtorch."""
        whole, _ = super().ops_to_not_decompose(ep)
        return [operator for operator in whole if operator in _FUSED_OR_TILED or not _is_cia_op(operator)], None

    def partition(self, exported_program: ExportedProgram) -> Any:
        stock = aoti_partitioner.get_non_lowered_nodes

        def candidates(graph: fx.Graph) -> list[fx.Node]:
            return [node for node in stock(graph) if node not in self._withheld]

        with patch.object(aoti_partitioner, "get_non_lowered_nodes", candidates):
            result = super().partition(exported_program)
        # After `separate_sizes` a number has one user, and belongs wherever that is.
        nodes = list(exported_program.graph.nodes)
        for node in filter(is_number, reversed(nodes)) if self._withheld else ():
            if node.users and node.op == "call_function":
                node.meta[_TAG] = next(iter(node.users)).meta.get(_TAG)
        used = {node.meta.get(_TAG) for node in nodes if node.op == "call_function"}
        result.partition_tags = {tag: spec for tag, spec in result.partition_tags.items() if tag in used}
        for node in nodes:
            if node.meta.get(_TAG) not in result.partition_tags:
                node.meta.pop(_TAG, None)
        return result


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def separate_sizes(module: fx.GraphModule) -> PassResult:
    """Let each operation work its sizes out for itself: only tensors can enter or leave a delegate."""

    def private(node: fx.Node) -> fx.Node:
        return module.graph.node_copy(node, private) if is_number(node) and node.op == "call_function" else node

    for user in [node for node in module.graph.nodes if not is_number(node)]:
        with module.graph.inserting_before(user):
            user.args, user.kwargs = fx.map_arg(user.args, private), fx.map_arg(user.kwargs, private)
    module.graph.eliminate_dead_code()
    module.recompile()
    return PassResult(module, True)
