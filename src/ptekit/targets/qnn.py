"""Qualcomm's Hexagon NPU (HTP), through QNN."""

from __future__ import annotations

import importlib.util
import os
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ptekit.precision import Precision
from ptekit.report import Evidence
from ptekit.targets.base import Lowering, LowerOptions, Target

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

# QNN 2.51 takes no fp16 operation for these. For SM8350 it does, and the emulator runs it, but the chip cannot.
_CHIPS_WITHOUT_FP16 = frozenset(
    {"QCM6490", "SAR2230P", "SM7675", "SM8350", "SM8635", "SSG2115P", "SSG2125P", "SW6100", "SXR1230P"}
)


class Qnn(Target):
    name = "qnn"
    summary = "Qualcomm Hexagon NPUs"
    backend_id = "QnnBackend"
    compiler_modules = ("executorch.backends.qualcomm.utils.utils",)
    is_accelerator = True
    has_dynamic_shapes = False
    rounding_margin_db = 10.0
    check_samples = 8

    @classmethod
    def chips(cls) -> Sequence[str]:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

        return sorted(chip.name for chip in QcomChipset if chip is not QcomChipset.UNKNOWN_SM)

    def precisions(self) -> Sequence[Precision]:
        return (Precision.INT8,) if self.chip in _CHIPS_WITHOUT_FP16 else (Precision.FP16, Precision.INT8)

    def missing_tools(self) -> str | None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return "Qualcomm's compiler and emulator need x86-64 Linux."
        folder = _library_folder()
        if folder is None:
            return "Qualcomm's libraries are not installed. Run: pip install onnxruntime-qnn==2.7.0 (the extra 'qnn')."
        if not (folder / "libQnnHtp.so").exists():
            return f"{folder} has no libQnnHtp.so. Point QNN_SDK_ROOT at Qualcomm's SDK, or unset it."
        return None

    def evidence(self) -> Evidence:
        return Evidence.EMULATED

    def quantizing(self) -> AbstractContextManager[None]:
        from ptekit.upstream.qnn import contained_side_effects

        return contained_side_effects()

    def quantizer(self, precision: Precision, keep_float: frozenset[str]) -> Quantizer:
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from torchao.quantization.pt2e import HistogramObserver

        quantizer = QnnQuantizer(soc_model=QcomChipset[self.chip])
        # The default observer is a moving average, so its range depends on the order of the data.
        quantizer.set_default_quant_config(
            QuantDtype.use_8a8w, is_conv_per_channel=True, is_linear_per_channel=True, act_observer=HistogramObserver
        )
        quantizer.add_discard_nodes(sorted(keep_float))
        return quantizer

    def start(self) -> None:
        from ptekit.upstream.qnn import load_libraries

        super().start()
        folder = _library_folder()
        assert folder is not None
        load_libraries(folder)

    def lower(self, program: ExportedProgram, options: LowerOptions) -> Lowering:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils as qnn

        from ptekit.upstream.refusals import qnn_refusals

        htp = qnn.generate_htp_compiler_spec(use_fp16=not options.precision.is_quantized)
        specs = options.merged_specs(qnn.generate_qnn_executorch_compiler_spec(QcomChipset[self.chip], htp))
        with qnn_refusals() as refusals:
            methods = dict(options.constant_methods)
            edge = qnn.to_edge_transform_and_lower_to_qnn(program, None, specs, constant_methods=methods)
        return Lowering(edge, refusals)


def _library_folder() -> Path | None:
    """Find the user's own SDK, or else the libraries in Qualcomm's onnxruntime-qnn wheel."""
    if root := os.environ.get("QNN_SDK_ROOT"):
        return Path(root, "lib", "x86_64-linux-clang")
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    return Path(wheel.origin).parent if wheel and wheel.origin else None
