"""MediaTek's NPUs, through NeuroPilot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from ptekit.evidence import Evidence
from ptekit.precision import Precision
from ptekit.targets.base import AFTER_ATTENTION, COMMON_REWRITES, Target
from ptekit.targets.flow import Flow, Lowering, LowerOptions
from ptekit.worker.interpreter import missing_modules

if TYPE_CHECKING:
    from torch import fx
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

_VENDOR_NAMES = {
    Precision.A16W16: "A16W16",
    Precision.A16W8: "A16W8",
    Precision.A16W4: "A16W4",
    Precision.INT8: "A8W8",
    Precision.A8W4: "A8W4",
}


class Neuropilot(Target):
    name = "neuropilot"
    summary = "MediaTek Dimensity NPUs"
    tested = "quantization, in simulation; never with MediaTek's SDK, or on a chip"
    backend_id = "NeuropilotBackend"
    is_accelerator = True
    has_dynamic_shapes = False
    takes_sdk_python = True
    folds_quantize = False
    # ExecuTorch always passes --relax-fp32 to the compiler.
    relaxed: ClassVar[Mapping[Precision, Precision]] = {Precision.FP32: Precision.FP16}

    @classmethod
    def chips(cls) -> Sequence[str]:
        return "mt6989", "mt6991", "mt6993"

    def precisions(self) -> Sequence[Precision]:
        return Precision.FP16, *_VENDOR_NAMES

    def missing_sdk(self) -> str | None:
        if missing := missing_modules(("mtk_converter", "mtk_neuron"), self.sdk_python):
            return (
                f"{self.sdk_python or 'This Python'} lacks {' and '.join(missing)}, of MediaTek's NeuroPilot Express "
                "SDK (neuropilot.mediatek.com). Its wheels are for Python 3.10: install them there, with "
                "executorch==1.5.1 and torch==2.14.1, and pass that interpreter as --sdk-python."
            )
        return None

    def tools(self) -> str | None:
        return None if self.sdk_python else ""

    def evidence(self) -> Evidence:
        return Evidence.SIMULATED

    def rewrites(self, precision: Precision) -> Sequence[str]:
        # The quantizer's own decomposition of attention drops the scale, and fails on a causal mask.
        attention = ("bounded_attention", *AFTER_ATTENTION)
        return (*COMMON_REWRITES, *attention, *(["hardtanh_to_relu6"] if precision.is_quantized else []))

    def quantizer(self, precision: Precision, *, training: bool = False) -> Quantizer:
        from ptekit.upstream.neuropilot import make_quantizer

        return make_quantizer(_VENDOR_NAMES[precision], training=training)

    def start(self) -> None:
        if self.sdk_python is None:
            super().start()

    @contextmanager
    def flow(self, program: ExportedProgram, options: LowerOptions) -> Iterator[Flow]:
        from executorch.backends.mediatek import NeuropilotPartitioner
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        from ptekit.upstream.exir import unverified

        skipped: set[str] = set()

        def withhold(nodes: Sequence[fx.Node]) -> None:
            skipped.update(node.name for node in nodes)

        specs = options.merged_specs([CompileSpec("platform-config", str(self.chip).encode())])
        yield Flow(
            program,
            NeuropilotPartitioner(specs, op_names_to_skip=skipped),
            withhold,
            edge_config=unverified(),
            finish=partial(Lowering, refusal=lambda node: "MediaTek's converter does not take it"),
        )
