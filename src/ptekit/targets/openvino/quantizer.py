"""Quantize what OpenVINO runs in int8: the inputs of layers, and of the sums between convolutions.

NNCF's own quantizer fails on a layer norm or an LSTM and cannot train. It also moves each rounding away from the
operation that asks for it, so that one operation cannot be kept in float.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from ptekit.nodes import operator_name
from ptekit.rewrites.editing import constant_value, value_of

_CONVOLUTIONS = ("aten::conv1d", "aten::conv2d", "aten::conv3d")
_LEAST_SCALE = 2**-20


class _SevenBits(pt2e.MovingAveragePerChannelMinMaxObserver):  # type: ignore[misc]
    """An x86 CPU without VNNI adds pairs of products in 16 bits, and saturates. OpenVINO takes only whole bytes."""

    def __init__(self, **options: Any) -> None:
        super().__init__(averaging_constant=1, **options)  # In training, weights would outgrow a range that lags.

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero = super().calculate_qparams()
        return 2 * scale, zero


class LayerQuantizer(Quantizer):  # type: ignore[misc]
    def __init__(self, *, training: bool) -> None:
        def observer(calibrating: Any, learning: Any) -> Any:
            if training:
                return pt2e.FakeQuantize.with_args(observer=learning, eps=_LEAST_SCALE)
            return calibrating.with_args(eps=_LEAST_SCALE)

        ranges = observer(pt2e.HistogramObserver, pt2e.MovingAverageMinMaxObserver)
        rows = observer(pt2e.PerChannelMinMaxObserver, pt2e.MovingAveragePerChannelMinMaxObserver)
        self._activation = QuantizationSpec(torch.uint8, ranges, 0, 255, torch.per_tensor_affine)
        self._depthwise = QuantizationSpec(torch.int8, rows, -128, 127, torch.per_channel_symmetric, ch_axis=0)
        self._weight = replace(self._depthwise, observer_or_fake_quant_ctr=observer(_SevenBits, _SevenBits))

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        for node in model.graph.nodes:
            name, inputs = operator_name(node), node.args[:2]
            if name in (*_CONVOLUTIONS, "aten::linear") and constant_value(model, inputs[1]) is not None:
                weight = self._depthwise if _is_depthwise(node) else self._weight
                specs = dict(zip(inputs, (self._activation, weight), strict=True))
            elif name == "aten::add" and _is_residual(node):
                specs = dict.fromkeys(inputs, self._activation)
            else:
                continue
            if all(x.meta["val"].dtype == torch.float32 for x in specs):
                node.meta["quantization_annotation"] = QuantizationAnnotation(specs, _annotated=True)
        return model

    def validate(self, model: fx.GraphModule) -> None:
        pass


def _is_depthwise(layer: fx.Node) -> bool:
    """Its kernels sum in 32 bits on every CPU."""
    x, weight = value_of(layer.args[:2])
    return bool(weight.ndim == 4 and weight.shape[1] == 1 < weight.shape[0] == x.shape[-3])


def _is_residual(add: fx.Node) -> bool:
    terms = add.all_input_nodes
    shapes = {str(getattr(term.meta.get("val"), "shape", None)) for term in terms}
    return len(terms) == 2 and len(shapes) == 1 and any(operator_name(term) in _CONVOLUTIONS for term in terms)
