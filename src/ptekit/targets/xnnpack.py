"""XNNPACK: Arm and x86 CPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ptekit.nodes import operator_name
from ptekit.precision import Precision
from ptekit.targets.base import AFTER_ATTENTION, COMMON_REWRITES, Target, Widening
from ptekit.targets.flow import Flow, Lowering, LowerOptions

if TYPE_CHECKING:
    from torch import fx
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

_LAYER_STEPS = ("Fully Connected", "Convolution", "Deconvolution", "Batch Matrix Multiply")
_ONLY_IN_FLOAT = ("aten::softmax", "aten::layer_norm")


class Xnnpack(Target):
    name = "xnnpack"
    summary = "Arm and x86 CPUs"
    backend_id = "XnnpackBackend"
    has_loops = True
    has_methods = True
    shares_state = True
    generates_in = (Precision.FP32, Precision.INT8_DYNAMIC, Precision.INT4)
    takes_shortcuts = True
    float_cost = 2.5
    compiler_modules = ("ptekit.upstream.xnnpack", "ptekit.lowering.forms")

    def precisions(self) -> Sequence[Precision]:
        return Precision.FP32, Precision.FP16, Precision.INT8, Precision.INT8_DYNAMIC, Precision.INT4

    def fastest_first(self, *, is_mostly_linear: bool) -> Sequence[Precision]:
        """fp16 is left out, since many CPUs have no arithmetic for it."""
        integers = Precision.INT8_DYNAMIC, Precision.INT8
        return (*(integers if is_mostly_linear else integers[1:]), Precision.FP32)

    def tools(self) -> str | None:
        return ""

    def rewrites(self, precision: Precision) -> Sequence[str]:
        attention = ("plain_attention", *AFTER_ATTENTION)
        return (
            *COMMON_REWRITES,
            "roll_as_slices",
            "split_depthwise",
            "cancel_transposes",
            *attention,
            *(["to_half"] if precision is Precision.FP16 else []),
        )

    def quantizer(self, precision: Precision, *, training: bool = False) -> Quantizer:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from torchao.quantization import pt2e

        from ptekit.upstream.xnnpack_quantizer import QuickQuantizer

        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=True, is_qat=training, is_dynamic=precision is Precision.INT8_DYNAMIC
        )
        # The stock floor of 2**-12 on a scale leaves a channel of small weights only a few of its 255 levels.
        observer = pt2e.PerChannelMinMaxObserver.with_args(eps=2**-20)
        if training:
            observer = pt2e.FakeQuantize.with_args(observer=pt2e.MovingAveragePerChannelMinMaxObserver, eps=2**-20)
        config = replace(config, weight=replace(config.weight, observer_or_fake_quant_ctr=observer))
        return QuickQuantizer().set_global(config).set_filter_function(lambda node: not _stays_float(node))

    def widening(self, precision: Precision) -> Widening | None:
        if precision is Precision.INT4:
            return Widening(Precision.INT8_DYNAMIC, 0.0, growth=0.14)
        return Widening(Precision.INT8_DYNAMIC, 0.1) if precision is Precision.INT8 else None

    def timed_steps(self, delegate: memoryview, names: Sequence[str]) -> Sequence[int | None] | None:
        """XNNPACK names only the kind of each step. It fuses and adds small ones, but keeps the layers in order."""
        from ptekit.formats.xnnpack import layer_handles

        layers, handles = (
            [at for at, name in enumerate(names) if name.startswith(_LAYER_STEPS)],
            layer_handles(delegate),
        )
        known = dict(zip(layers, handles, strict=True)) if len(layers) == len(handles) else {}
        return [known.get(at) for at in range(len(names))]

    @contextmanager
    def flow(self, program: ExportedProgram, options: LowerOptions) -> Iterator[Flow]:
        from executorch.backends.xnnpack.utils.configs import get_transform_passes, get_xnnpack_edge_compile_config

        from ptekit.lowering.forms import delegable_forms
        from ptekit.upstream import xnnpack as adjustments
        from ptekit.upstream.refusals import xnnpack_refusals

        partitioner = adjustments.SelectivePartitioner(adjustments.partitioner_configs())
        partitioner.delegation_spec.compile_specs.extend(options.merged_specs([]))
        storage = adjustments.half_convolution_weights() if options.precision is Precision.FP16 else nullcontext()
        with (
            xnnpack_refusals() as refusal,
            adjustments.without_idle_passes(),
            adjustments.slicing_dynamic_shapes(),
            storage,
        ):
            yield Flow(
                program,
                partitioner,
                partitioner.withhold,
                get_transform_passes([partial(delegable_forms, options.on_cpu)]),
                get_xnnpack_edge_compile_config(),
                partial(Lowering, refusal=refusal),
            )


def _stays_float(node: fx.Node) -> bool:
    """Tell whether quantizing would gain no speed, because XNNPACK runs what follows in float, and cost accuracy.

    That holds inside attention, whose mask is infinite, and for the sums before a norm, which have large outliers.
    """
    import torch

    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        return True
    feeds_float = any(operator_name(user) in _ONLY_IN_FLOAT for user in node.users)
    is_in_attention = node.meta.get("stands_for") == "aten::scaled_dot_product_attention"
    return is_in_attention or (operator_name(node) == "aten::add" and feeds_float)
