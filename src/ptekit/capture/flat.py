"""A model as a function from tensors to tensors."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import traceback as fx_traceback

from ptekit.binary import FORWARD
from ptekit.capture.attributes import Attribute, trace_assignments
from ptekit.capture.dynamic import Dims
from ptekit.capture.recurrence import DynamicRecurrence
from ptekit.capture.slicing import ClampedSlices
from ptekit.models.model import Model
from ptekit.python_state import snapshot
from ptekit.signature import Layout
from ptekit.tensors import Tensors, tensors_in, with_tensors
from ptekit.upstream.torch_internals import limit

FIRST_STACK = "ptekit_module_stack"


@dataclass(frozen=True)
class Tracing:
    dims: Sequence[Dims]
    """Each tensor's dynamic axes."""
    state: Collection[Attribute]
    has_loops: bool
    clamps_slices: bool


class FlatModule(nn.Module):
    """Takes the tensor leaves of the model's arguments, and returns those of its result."""

    def __init__(self, model: Model, tracing: Tracing | None = None) -> None:
        """`tracing` is given if this is for torch.export."""
        super().__init__()
        self.wrapped = model.module
        layouts: list[Layout] = []
        changed: set[Attribute] = set()
        touched: list[str] = []

        # A closure, because torch.export takes tensors in attributes for constants and undoes writes to attributes.
        def call(tensors: Tensors) -> Tensors:
            args, kwargs = with_tensors((model.args, model.kwargs), tensors)
            method = (
                partial(run_graph, model.module) if model.method == FORWARD else getattr(model.module, model.method)
            )
            if tracing:
                for x, axes in zip(tensors, tracing.dims, strict=True):
                    for axis, dim in axes.items():
                        limit(x.shape[axis], dim.max)
                before = snapshot(model.module)
                with (
                    DynamicRecurrence(tracing.has_loops) if any(tracing.dims) else nullcontext(),
                    ClampedSlices() if tracing.clamps_slices else nullcontext(),
                ):
                    result, attributes = trace_assignments(
                        model.module, tracing.state, partial(method, *args, **kwargs)
                    )
                changed.update(attributes)
                after = snapshot(model.module)
                touched.extend(path for path in before | after if before.get(path) != after.get(path))
            else:
                result = method(*args, **kwargs)
            layouts[:] = [Layout.of(result)]
            return tensors_in(result)

        self._call, self._layout = call, lambda: layouts[0]
        self.changed_attributes, self.touched_paths = lambda: changed, lambda: touched

    @property
    def layout(self) -> Layout:
        """The nesting of the latest result."""
        return self._layout()

    def forward(self, *tensors: Tensor) -> Tensors:
        return self._call(tensors)


def run_graph(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a module. If it is a graph that is being traced again, its nodes keep the paths of their first modules."""
    if not (isinstance(module, fx.GraphModule) and torch.compiler.is_exporting()):
        return module(*args, **kwargs)
    with fx_traceback.preserve_node_meta():
        return _WithPaths(module).run(*inspect.signature(module.forward).bind(*args, **kwargs).args)


class _WithPaths(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        with fx_traceback.annotate({FIRST_STACK: dict(n.meta.get("nn_module_stack") or {})}):
            return super().run_node(n)
