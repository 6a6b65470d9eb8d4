"""Intel's OpenVINO, on this host's CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ptekit.precision import Precision
from ptekit.targets.base import AFTER_ATTENTION, COMMON_REWRITES, Target
from ptekit.targets.flow import Flow, LowerOptions

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer


class Openvino(Target):
    name = "openvino"
    summary = "Intel CPUs"
    tested = "on an x86-64 CPU; never on Intel's GPUs or NPUs"
    backend_id = "OpenvinoBackend"
    compiler_modules = ("ptekit.upstream.openvino",)
    has_integer_io = False
    folds_quantize = False
    float_cost = 2.5

    def precisions(self) -> Sequence[Precision]:
        return Precision.FP32, Precision.INT8

    def missing_tools(self) -> str | None:
        if not (find_spec("openvino") and find_spec("nncf")):
            return "OpenVINO and NNCF are not installed. Run: pip install 'openvino<2027' nncf (the extra 'openvino')."
        return None

    def tools(self) -> str | None:
        return ""  # It is a package, and compiles for this host. The cache knows both.

    def rewrites(self, precision: Precision) -> Sequence[str]:
        return (*COMMON_REWRITES, "plain_attention", *AFTER_ATTENTION)

    def quantizer(self, precision: Precision, *, training: bool = False) -> Quantizer:
        from ptekit.targets.openvino.quantizer import LayerQuantizer

        return LayerQuantizer(training=training)

    @contextmanager
    def flow(self, program: ExportedProgram, options: LowerOptions) -> Iterator[Flow]:
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        from ptekit.upstream.exir import unverified
        from ptekit.upstream.openvino import SelectivePartitioner

        partitioner = SelectivePartitioner(options.merged_specs([CompileSpec("device", b"CPU")]))
        yield Flow(program, partitioner, partitioner.withhold, edge_config=unverified())
