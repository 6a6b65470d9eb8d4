"""Run a lowered program whose partitions exist as TFLite models: those on LiteRT, and the rest in PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ptekit.nodes import operator_name
from ptekit.targets.flow import Forward


@dataclass(frozen=True)
class Intermediate:
    model: bytes
    channels_last_inputs: tuple[bool, ...]
    channels_last_outputs: tuple[bool, ...]
    """The device's delegate transposes these on the way in and out."""


def with_partitions_on_litert(program: ExportedProgram, intermediate_of: Callable[[Any], Intermediate]) -> Forward:
    module = program.module(check_guards=False)
    for name, buffer in list(module.named_buffers()):
        if name in program.graph_signature.buffers_to_mutate.values():
            buffer.data = copy.deepcopy(buffer.data)  # The file must start from the state before any call.
    for node in module.graph.nodes:
        if operator_name(node) == "executorch_call_delegate":
            partition = _Partition(intermediate_of(program.graph_module.get_submodule(node.args[0].target)))
            module.add_module(f"litert_{node.name}", partition)
            node.op, node.target, node.args = "call_module", f"litert_{node.name}", node.args[1:]
    module.recompile()
    return lambda inputs: module(*inputs)


class _Partition(torch.nn.Module):
    def __init__(self, intermediate: Intermediate) -> None:
        super().__init__()
        self._intermediate = intermediate

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        own, interpreter = self._intermediate, self._interpreter
        for x, slot, is_last in zip(inputs, interpreter.get_input_details(), own.channels_last_inputs, strict=True):
            x = x.movedim(1, -1) if is_last else x
            interpreter.set_tensor(slot["index"], x.detach().contiguous().numpy())
        interpreter.invoke()
        outputs = (torch.from_numpy(interpreter.get_tensor(x["index"])) for x in interpreter.get_output_details())
        return [
            x.movedim(-1, 1).contiguous() if is_last else x
            for x, is_last in zip(outputs, own.channels_last_outputs, strict=True)
        ]

    @cached_property
    def _interpreter(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        # LiteRT's own integer kernels define what a TFLite model means. Its default delegate rounds otherwise.
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=self._intermediate.model, experimental_op_resolver_type=kernels)
        interpreter.allocate_tensors()
        return interpreter
