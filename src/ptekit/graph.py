"""The value that flows from capture to lowering."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from ptekit.signature import TensorSpec
from ptekit.targets.flow import DynamicAxis, Setting, VanishingAxes
from ptekit.tensors import Tensors, fresh_copies, tensors_in


@dataclass(frozen=True)
class Graph:
    module: fx.GraphModule
    """ATen operators from tensors to a tuple of tensors. Each node's `meta["val"]` has its shape and dtype."""
    example: Tensors
    inputs: tuple[TensorSpec, ...]
    state: tuple[str, ...]
    """The buffers that each call updates."""
    vanishing: VanishingAxes = field(default_factory=dict)

    def fork(self) -> Graph:
        """Copy the graph for editing. The tensors are shared: replace them, and never write into them."""
        module = fx.GraphModule(self.module, copy.deepcopy(self.module.graph))
        for part in module.modules():
            part.training = False  # A quantized loop's eval() raises.
        return replace(self, module=module)

    def output_values(self) -> list[torch.Tensor]:
        """Give a fake tensor with the shape and dtype of each output."""
        (output,) = self.module.graph.find_nodes(op="output")
        return [node.meta["val"] for node in output.args[0]]

    def dynamic_axes(self) -> list[DynamicAxis]:
        return [
            DynamicAxis(position, spec.name, index, axis.symbol, range(axis.min, axis.max + 1, axis.step))
            for position, spec in enumerate(self.inputs)
            for index, axis in spec.axes.items()
        ]

    def shapes_at(self, setting: Setting) -> list[list[int]]:
        """Axes that the setting leaves out keep the example's size."""
        shapes = [list(x.shape) for x in self.example]
        for axis in self.dynamic_axes():
            if axis.symbol in setting:
                shapes[axis.input][axis.axis] = axis.sizes[setting[axis.symbol]]
        return shapes

    def smallest_settings(self) -> list[Setting]:
        """Each dynamic size at its least, alone and then together."""
        least = dict.fromkeys((axis.symbol for axis in self.dynamic_axes()), 0)
        return [*({symbol: 0} for symbol in least if len(least) > 1), *([least] if least else [])]

    def export(self) -> ExportedProgram:
        dims = tuple(
            {index: Dim.DYNAMIC(min=axis.min, max=axis.max) for index, axis in spec.axes.items()}
            for spec in self.inputs
        )
        return torch.export.export(self.module, fresh_copies(self.example), dynamic_shapes=dims, strict=False)


def traced_inputs(program: ExportedProgram) -> tuple[Any, ...]:
    """Give the fake tensor, with its symbolic sizes, of each tensor that the user passes."""
    names = set(program.graph_signature.user_inputs)
    return tensors_in(
        [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    )
