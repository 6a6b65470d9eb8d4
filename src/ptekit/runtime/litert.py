"""Run a partition that exists as a TFLite model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Intermediate:
    model: bytes
    channels_last_inputs: tuple[bool, ...]
    channels_last_outputs: tuple[bool, ...]
    """The device's delegate transposes these on the way in and out."""


class OnLitert:
    def __init__(self, intermediate: Intermediate) -> None:
        self._intermediate = intermediate

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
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
