"""Qualcomm's Hexagon NPU (HTP), through QNN."""

from __future__ import annotations

import importlib.util
import math
import os
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ptekit.evidence import Evidence
from ptekit.precision import Precision
from ptekit.targets.base import AFTER_ATTENTION, COMMON_REWRITES, Target
from ptekit.targets.flow import Flow, LowerOptions

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

# QNN 2.51 takes no fp16 operation for these. For SM8350 it does, and the emulator runs it, but the chip cannot.
_CHIPS_WITHOUT_FP16 = frozenset(
    {"QCM6490", "SAR2230P", "SM7675", "SM8350", "SM8635", "SSG2115P", "SSG2125P", "SW6100", "SXR1230P"}
)
_IN_FP16 = (Precision.FP16, Precision.FP16W8)
# Qualcomm's name for each precision, and the first generation of the NPU that has it.
_TYPES = {
    Precision.FP16: ("fp16", 68),
    Precision.A16W16: ("16a16w", 73),
    Precision.FP16W8: ("fp16a8w", 68),
    Precision.A16W8: ("16a8w", 68),
    Precision.INT8: ("8a8w", 68),
    Precision.A16W4_BLOCK: ("16a4w_block", 69),
    Precision.A16W4: ("16a4w", 68),
    Precision.A8W4: ("8a4w", 68),
    Precision.A16W2: ("16a2w", 73),
}


class Qnn(Target):
    name = "qnn"
    summary = "Qualcomm Hexagon NPUs"
    tested = "with QNN 2.51's compiler and emulator; never on a chip"
    backend_id = "QnnBackend"
    compiler_modules = ("ptekit.upstream.qnn_flow",)
    is_accelerator = True
    has_dynamic_shapes = False
    generates_in = (Precision.FP16,)
    rounding_margin_db = 10.0
    agreement_db = 30.0  # As for fp16. The NPU approximates at 16 bits too: sound deep networks reach about 41.
    check_samples = 8
    takes_shortcuts = True

    @classmethod
    def chips(cls) -> Sequence[str]:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

        return sorted(chip.name for chip in QcomChipset if chip is not QcomChipset.UNKNOWN_SM)

    def precisions(self) -> Sequence[Precision]:
        from ptekit.upstream.qnn import generation

        own = generation(self.chip) if self.chip else math.inf
        lacking = _IN_FP16 if self.chip in _CHIPS_WITHOUT_FP16 else ()
        return [precision for precision, (_, first) in _TYPES.items() if own >= first and precision not in lacking]

    def missing_tools(self) -> str | None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return "Qualcomm's compiler and emulator need x86-64 Linux."
        folder = _library_folder()
        if folder is None:
            return "Qualcomm's libraries are not installed. Run: pip install onnxruntime-qnn==2.7.0 (the extra 'qnn')."
        if not (folder / "libQnnHtp.so").exists():
            return f"{folder} has no libQnnHtp.so. Point QNN_SDK_ROOT at Qualcomm's SDK, or unset it."
        return None

    def tools(self) -> str | None:
        libraries = sorted(folder.glob("*.so")) if (folder := _library_folder()) else []
        return repr([(path, path.stat().st_size, path.stat().st_mtime_ns) for path in libraries])

    def evidence(self) -> Evidence:
        return Evidence.EMULATED

    def rewrites(self, precision: Precision) -> Sequence[str]:
        # The quantizer's own stand-in for an infinite mask is so large that the scores are rounded to whole numbers.
        attention = ("bounded_attention", *AFTER_ATTENTION)
        # In about every other compile, a linear layer with blocks loses its bias or gives garbage.
        blocks = ["linear_to_convolution"] if precision is Precision.A16W4_BLOCK else []
        return ("cache_as_buffers", *COMMON_REWRITES, *(attention if precision.needs_calibration else ()), *blocks)

    def in_process(self) -> AbstractContextManager[None]:
        from ptekit.upstream.qnn import contained_side_effects

        return contained_side_effects()

    def quantizer(self, precision: Precision, *, training: bool = False) -> Quantizer:
        from ptekit.upstream.qnn_quantizer import SoundQuantizer

        return SoundQuantizer(str(self.chip), _TYPES[precision][0], training=training)

    def start(self) -> None:
        from ptekit.upstream.qnn import load_libraries

        super().start()
        folder = _library_folder()
        assert folder is not None
        load_libraries(folder)

    def flow(self, program: ExportedProgram, options: LowerOptions) -> AbstractContextManager[Flow]:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils as qnn

        from ptekit.upstream.qnn_flow import qnn_flow

        htp = qnn.generate_htp_compiler_spec(use_fp16=options.precision in _IN_FP16)
        specs = options.merged_specs(qnn.generate_qnn_executorch_compiler_spec(QcomChipset[self.chip], htp))
        return qnn_flow(program, specs, options.integer_io, options.on_cpu)


def _library_folder() -> Path | None:
    """Find the user's own SDK, or else the libraries in Qualcomm's onnxruntime-qnn wheel."""
    if root := os.environ.get("QNN_SDK_ROOT"):
        return Path(root, "lib", "x86_64-linux-clang")
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    return Path(wheel.origin).parent if wheel and wheel.origin else None
