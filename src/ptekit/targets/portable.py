"""ExecuTorch's own CPU kernels, with no delegate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ptekit.errors import PtekitError
from ptekit.precision import Precision
from ptekit.targets.base import COMMON_REWRITES, Lowering, LowerOptions, Target

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Portable(Target):
    name = "portable"
    summary = "Any CPU, on ExecuTorch's own kernels: the smallest runtime, and slow"
    check_samples = 16

    def precisions(self) -> Sequence[Precision]:
        return Precision.FP32, Precision.FP16

    def rewrites(self, precision: Precision) -> Sequence[str]:
        return (*COMMON_REWRITES, "merge_duplicates", *(["to_half"] if precision is Precision.FP16 else []))

    def lower(self, program: ExportedProgram, options: LowerOptions) -> Lowering:
        from executorch.exir import to_edge_transform_and_lower

        if options.compile_specs:
            raise PtekitError("portable has no delegate to take compile_specs. Leave them out.")
        return Lowering(to_edge_transform_and_lower(program, constant_methods=dict(options.constant_methods)))
