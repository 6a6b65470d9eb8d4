"""Qualcomm's quantizer, without the settings that give wrong numbers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.observers.per_block_param_observer import (
    PerBlockParamFakeQuantize,
    PerBlockParamObserver,
)
from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch import fx
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver, MovingAverageMinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

_BLOCK_SIZES = (32, 16)
_LAYERS = (aten.conv1d.default, aten.conv2d.default, aten.linear.default, aten.add.Tensor)
_CLIPS: dict[Any, Any] = {aten.relu.default: (0, None), aten.relu6.default: (0, 6), aten.hardtanh.default: None}


class SoundQuantizer(QnnQuantizer):  # type: ignore[misc]
    def __init__(self, chip: str, dtype: str, *, training: bool) -> None:
        super().__init__(soc_model=QcomChipset[chip])
        # The default is a moving average, whose range depends on the order of the data and cuts off ordinary values.
        observer = HistogramObserver if dtype.startswith("8a") else MinMaxObserver
        # With 16-bit weights, a scale for each channel overflows biases, and the NPU computes it less exactly.
        is_per_channel = dtype != "16a16w"
        self._settings = {
            "quant_dtype": QuantDtype[f"use_{dtype}"],
            "is_qat": training,
            "is_conv_per_channel": is_per_channel,
            "is_linear_per_channel": is_per_channel,
            "act_observer": MovingAverageMinMaxObserver if training else observer,
        }
        self.set_default_quant_config(**self._settings)

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        super().annotate(model)
        for node in model.graph.nodes if not self._settings["is_qat"] else ():
            _spend_range_on_what_passes(node)
        return model

    def _get_quant_config(self, node: fx.Node) -> Any:
        dtype, width = self._settings["quant_dtype"], _pointwise_width(node)
        # QNN has these two types only for linear layers and 1x1 convolutions. On others, blocks give wrong numbers.
        if dtype is QuantDtype.use_fp16a8w and not width:
            return None
        if dtype is QuantDtype.use_16a4w_block and (sizes := [n for n in _BLOCK_SIZES if width > n and not width % n]):
            # A new configuration each time: in a shared one, every layer would get the last layer's block size.
            config = ModuleQConfig(**self._settings).per_block_quant_config_list[0]
            observer = _RoundedBlockFakeQuantize if self._settings["is_qat"] else _RoundedBlockObserver
            config.weight = replace(config.weight, observer_or_fake_quant_ctr=observer.with_args(eps=2**-23))
            return replace(config, block_size=(1, sizes[0], *node.all_input_nodes[1].meta["val"].shape[2:]))
        config = super()._get_quant_config(node)
        if config is None or config.bias is None or callable(config.bias):
            return config
        # LayerNorm's largest bias would be 2**31 - 1 steps, which rounds up in float32 and wraps around.
        return replace(config, bias=replace(config.bias, quant_min=-(2**30), quant_max=2**30))


class _RoundedBlockObserver(PerBlockParamObserver):  # type: ignore[misc]
    """QNN keeps a block's scale in sixteenths of its row's largest, but stock rounds the weights for the exact one."""

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scales, zero_points = super().calculate_qparams()
        rows = scales.reshape(len(scales), -1)
        step = rows.amax(1, keepdim=True) / self.num_steps
        return ((rows / step).ceil().clamp(1, self.num_steps) * step).reshape(scales.shape), zero_points


class _RoundedBlockFakeQuantize(PerBlockParamFakeQuantize):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.activation_post_process = _RoundedBlockObserver(**settings)


def _spend_range_on_what_passes(activation: fx.Node) -> None:
    """A layer's output gets its own range, most of which goes to values that a ReLU after it then clips."""
    source = activation.all_input_nodes[0] if activation.target in _CLIPS else None
    if source is None or len(source.users) > 1 or source.target not in _LAYERS:
        return
    before, after = (node.meta.get("quantization_annotation") for node in (source, activation))
    if not before or not after or not isinstance(before.output_qspec, QuantizationSpec):
        return
    arguments = named_arguments(activation)
    bounds = _CLIPS[activation.target] or (arguments["min_val"], arguments["max_val"])
    make = before.output_qspec.observer_or_fake_quant_ctr

    class Clipped(make.p.func):  # type: ignore[misc,name-defined]
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            super().forward(x.clamp(*bounds))
            return x

    spec = replace(before.output_qspec, observer_or_fake_quant_ctr=Clipped.with_args(**make.p.keywords))
    before.output_qspec = after.input_qspec_map[source] = spec


def _pointwise_width(node: fx.Node) -> int:
    """Give the number of inputs of a linear layer or a 1x1 convolution, and 0 for anything else."""
    if node.target not in (aten.linear.default, aten.conv2d.default) or node.all_input_nodes[-1].op != "get_attr":
        return 0
    shape = node.all_input_nodes[1].meta["val"].shape
    is_grouped = len(node.args) > 6 and node.args[6] != 1
    return int(shape[1]) if len(shape) > 1 and math.prod(shape[2:]) == 1 and not is_grouped else 0
