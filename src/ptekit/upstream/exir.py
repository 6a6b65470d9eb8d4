"""Steps of ExecuTorch's lowering that have no public name."""

from __future__ import annotations

import operator
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchProgramManager
from executorch.exir.dialects._ops import ops as ops
from executorch.exir.program import _program
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from ptekit.errors import PtekitError


def unverified() -> EdgeCompileConfig:
    """Let operators outside the core set into the edge dialect, for a delegate to take whole."""
    return EdgeCompileConfig(_check_ir_validity=False)


def lift_constants(program: ExportedProgram) -> None:
    """`to_edge_transform_and_lower` does this after the passes, which may add constants. `transform` does not."""
    _program.lift_constant_tensor_pass(program)


def pythons_remainders(module: fx.GraphModule) -> PassResult:
    """The runtime's `%` of sizes takes the dividend's sign. This runs late, since tracing would simplify it away."""
    for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=operator.mod):
            with part.graph.inserting_before(node):
                rest = part.graph.node_copy(node)
                shifted = part.graph.call_function(operator.add, (rest, node.args[1]))
            shifted.meta["val"] = rest.meta["val"] + fx.map_arg(node.args[1], lambda x: x.meta["val"])
            node.update_arg(0, shifted)
        part.recompile()
    return PassResult(module, True)


def intermediate_of(partition: Any) -> Any:
    """Give what a back end's `preprocess` left in its result's `_delegate_info_meta`."""
    return partition.meta["_delegate_info_meta"]


def weights_file(program: ExecutorchProgramManager) -> bytes | None:
    """Give the .ptd. The public way writes it into a folder."""
    files = list(program._tensor_data.values())
    if len(files) > 1:
        raise PtekitError("the program would need several weights files. Leave out the compile specs that name them.")
    return bytes(files[0]) if files else None
