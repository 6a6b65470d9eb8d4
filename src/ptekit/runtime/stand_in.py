"""Run a lowered program that needs a chip: each partition as its intermediate, and the rest in PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from ptekit.nodes import operator_name
from ptekit.targets.flow import Forward


def with_partitions_replaced(program: ExportedProgram, runner_of: Callable[[Any], Forward]) -> Forward:
    """`runner_of` is given each lowered partition."""
    module = program.module(check_guards=False)
    for name, buffer in list(module.named_buffers()):
        if name in program.graph_signature.buffers_to_mutate.values():
            buffer.data = copy.deepcopy(buffer.data)  # The file must start from the state before any call.
    for node in module.graph.nodes:
        if operator_name(node) == "executorch_call_delegate":
            name = f"in_place_of_{node.name}"
            setattr(module, name, runner_of(program.graph_module.get_submodule(node.args[0].target)))
            with module.graph.inserting_before(node):
                runner = module.graph.create_node("get_attr", name)
            node.target, node.args = _call, (runner, *node.args[1:])
    module.recompile()
    return lambda inputs: module(*inputs)


def _call(runner: Forward, *inputs: Any) -> Any:
    return runner(inputs)
