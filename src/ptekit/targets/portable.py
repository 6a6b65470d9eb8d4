"""ExecuTorch's own CPU kernels, with no delegate."""

from __future__ import annotations

from collections.abc import Sequence

from ptekit.precision import Precision
from ptekit.targets.base import COMMON_REWRITES, Target


class Portable(Target):
    name = "portable"
    summary = "Any CPU, on ExecuTorch's own kernels: the smallest runtime, and slow"
    has_loops = True
    has_methods = True
    shares_state = True
    generates_in = (Precision.FP32,)
    takes_shortcuts = True
    check_samples = 16

    def precisions(self) -> Sequence[Precision]:
        return Precision.FP32, Precision.FP16

    def fastest_first(self, *, is_mostly_linear: bool) -> Sequence[Precision]:
        return (Precision.FP32,)

    def tools(self) -> str | None:
        return ""

    def rewrites(self, precision: Precision) -> Sequence[str]:
        return (*COMMON_REWRITES, "merge_duplicates", *(["to_half"] if precision is Precision.FP16 else []))
