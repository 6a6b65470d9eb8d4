"""Quantization-aware training with a target's own quantizer."""

from __future__ import annotations

import copy
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ShapesCollection

from ptekit.capture import Captured, capture
from ptekit.capture.flat import run_graph
from ptekit.errors import PtekitError, UsageError, explained
from ptekit.graph import Graph
from ptekit.isolation import undisturbed_process
from ptekit.models import ModelSource, load_methods
from ptekit.models.model import Model
from ptekit.nodes import is_layer
from ptekit.precision import Precision
from ptekit.quantize import convert, prepare
from ptekit.rewrites import rewrite
from ptekit.signature import Signature
from ptekit.targets import DEFAULT_TARGET, choose_precision, find_target
from ptekit.targets.base import Target
from ptekit.tensors import fresh_copies, tensors_in, with_tensors

LARGEST_BATCH = 4096


def prepare_qat(
    model: ModelSource,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    target: str | Target = DEFAULT_TARGET,
    precision: str | Precision = Precision.INT8,
) -> QatModel:
    """Give a copy of `model` that rounds as `target` will. Train it, then pass it to `export`."""
    target = find_target(target)
    precision = choose_precision(target, precision)
    if not precision.is_quantized:
        raise UsageError(f"{precision} needs no training. Name a quantized precision.")
    with undisturbed_process(verbose=False):
        source, *others = load_methods(model, args, kwargs, dynamic_shapes, dynamic=target.has_dynamic_shapes).values()
        if others:
            raise UsageError("quantization-aware training takes one model, not a dict of methods.")
        captured = _capture_for_training(source)
        graph = rewrite(captured.graph, target.rewrites(precision))
        return QatModel(source, captured.signature, trainable(graph, target, precision), target, precision)


def trainable(graph: Graph, target: Target, precision: Precision) -> Graph:
    """Batch norm is already folded, with its running statistics, so training sees the very weights that get rounded."""
    with explained(f"{target} cannot train in {precision}", "Use another precision."), target.in_process():
        module = prepare(graph, target.quantizer(precision, training=True), training=True)
    for node in module.graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        if isinstance(value, nn.Parameter) or (node.target not in graph.state and _is_weight(node)):
            delattr(module, node.target)
            module.register_parameter(node.target, nn.Parameter(value.detach(), value.is_floating_point()))
    return replace(graph, module=module)


class QatModel(nn.Module):
    """Called like the model that it came from. Ranges follow the data in train mode, and stand still in eval mode."""

    def __init__(self, source: Model, signature: Signature, graph: Graph, target: Target, precision: Precision) -> None:
        super().__init__()
        self.module, self.target, self.precision = graph.module, target, precision
        self._source, self._signature, self._graph = source, signature, graph

    def train(self, mode: bool = True) -> QatModel:
        # A graph has no mode of its own, and refuses to be given one.
        self.training = mode
        for part in self._roundings():
            part.enable_observer(mode)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self.module, self._signature, args, kwargs)

    def converted(self) -> Model:
        """Give the quantized model, and leave this one free to train on."""
        observers = [part.activation_post_process for part in self._roundings()]
        if all(not x.min_val.numel() or x.min_val.isinf().all() for x in observers if hasattr(x, "min_val")):
            raise PtekitError("the model from prepare_qat has seen no data, so it has no ranges. Train it first.")
        graph = replace(self._graph, module=_copy_of(self.module).cpu())
        with torch.no_grad():
            quantized = convert(graph, graph.module, self.target, self.precision).module
        return replace(self._source, module=_Quantized(quantized, self._signature, self._source.module))

    def _roundings(self) -> list[Any]:
        from torchao.quantization.pt2e import FakeQuantizeBase

        return [part for part in self.module.modules() if isinstance(part, FakeQuantizeBase)]


class _Quantized(nn.Module):
    def __init__(self, module: fx.GraphModule, signature: Signature, original: nn.Module) -> None:
        super().__init__()
        self.module = module

        def forward(*args: Any, **kwargs: Any) -> Any:
            return _call(self.module, signature, args, kwargs)

        forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
        self.forward = forward


def _call(module: fx.GraphModule, signature: Signature, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves = signature.name_leaves(args, kwargs)
    if missing := [spec.name for spec in signature.inputs if not isinstance(leaves.get(spec.name), Tensor)]:
        raise PtekitError(f"there is no tensor for input {missing[0]}. Call the model as its example was called.")
    return signature.outputs.build(iter(run_graph(module, *(leaves[spec.name] for spec in signature.inputs))))


def _copy_of(prepared: fx.GraphModule) -> fx.GraphModule:
    """In a plain copy, the quantizer's marks still point at the nodes of the original."""
    module = copy.deepcopy(prepared)
    by_name = {node.name: node for node in module.graph.nodes}
    for node in module.graph.nodes:
        if marks := node.meta.get("quantization_annotation"):
            inputs = {by_name.get(source.name, source): spec for source, spec in marks.input_qspec_map.items()}
            node.meta["quantization_annotation"] = replace(marks, input_qspec_map=inputs)
    return module


def _capture_for_training(model: Model) -> Captured:
    """The example is what the device will see, often one row, but training comes in batches."""
    if model.dynamic_shapes is not None:
        return capture(model)
    args, kwargs = with_tensors((model.args, model.kwargs), fresh_copies(tensors_in((model.args, model.kwargs))))
    batch, shapes, tensors = Dim("batch", max=LARGEST_BATCH), ShapesCollection(), tensors_in((args, kwargs))
    for x in tensors:
        if x.ndim and x.shape[:1] == tensors[0].shape[:1]:
            shapes[x] = {0: batch}
    try:
        return capture(replace(model, args=args, kwargs=kwargs, dynamic_shapes=shapes))
    except PtekitError:
        return capture(model)  # The model itself fixes its first axis.


def _is_weight(node: fx.Node) -> bool:
    """Tell whether a layer takes this constant, perhaps through fake quantization. Folding makes buffers of weights."""
    return any(_is_weight(user) if user.op == "call_module" else is_layer(user) for user in node.users)
