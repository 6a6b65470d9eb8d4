"""A plain graph as data for the worker. Unlike a .pt2 it takes no tracing to make, and no copy of the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import fx, nn

from ptekit.nodes import PROVENANCE
from ptekit.targets.flow import DynamicAxis
from ptekit.tensors import raw_bytes
from ptekit.upstream.torch_internals import is_operator, is_plain

if TYPE_CHECKING:
    from ptekit.graph import Graph


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Input:
    name: str
    shape: Sequence[int]
    dtype: torch.dtype


@dataclass(frozen=True)
class Weight(Input):
    content: np.ndarray[Any, Any]
    is_parameter: bool

    @classmethod
    def of(cls, name: str, x: torch.Tensor) -> Weight:
        return cls(name, tuple(x.shape), x.dtype, raw_bytes(x), isinstance(x, nn.Parameter))

    def tensor(self) -> torch.Tensor:
        if not self.content.size:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.from_numpy(self.content).view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Call:
    name: str
    operator: Any
    """Its path under `torch.ops`, or a Python function."""
    args: Any
    kwargs: Any
    meta: Mapping[str, Any]


@dataclass(frozen=True)
class Listing:
    inputs: Sequence[Input]
    axes: Sequence[DynamicAxis]
    weights: Sequence[Weight]
    calls: Sequence[Call]
    outputs: Sequence[Reference]

    @classmethod
    def of(cls, graph: Graph) -> Listing | None:
        """Give None unless every node is plain, and each dynamic size is a symbol itself."""
        module, axes = graph.module, graph.dynamic_axes()
        ranges = {axis.symbol: axis.sizes for axis in axes}
        if not all(map(is_plain, module.graph.nodes)) or any(
            x.sizes != ranges[x.symbol] or x.sizes.step > 1 for x in axes
        ):
            return None
        inputs = zip(module.graph.find_nodes(op="placeholder"), graph.example, strict=True)
        stored = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        return cls(
            [Input(node.name, tuple(x.shape), x.dtype) for node, x in inputs],
            axes,
            [Weight.of(name, x) for name, x in stored],
            [_call(node) for node in module.graph.nodes if node.op == "call_function"],
            fx.map_arg(module.graph.output_node().args[0], _reference),  # type: ignore[arg-type]
        )


def _reference(node: fx.Node) -> Any:
    return Reference(str(node.target) if node.op == "get_attr" else node.name)


def _call(node: fx.Node) -> Call:
    operator = str(node.target) if is_operator(node.target) else node.target
    meta = {key: node.meta[key] for key in PROVENANCE if node.meta.get(key)}
    return Call(node.name, operator, *fx.map_arg((node.args, node.kwargs), _reference), meta)
