"""What a report should warn of, although the file is right."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ptekit.precision import Precision

if TYPE_CHECKING:
    from ptekit.capture import Captured
    from ptekit.making import Made
    from ptekit.targets.base import Target


def export_notes(captured: Captured, target: Target, made: Made) -> Iterator[str]:
    precision, delegation = made.plan.precision, made.lowered.delegation
    yield from captured.notes
    yield from made.notes
    if precision in target.relaxed.values():
        yield f"{target}'s compiler runs every float model in {precision}."
    if target.backend_id and delegation and (delegation.cpu_work or 0) > 0.5:
        yield f"Warning: most of the work, about {delegation.cpu_work:.0%}, is left on the CPU's slow kernels."
    size = len(made.lowered.pte) - sum(map(len, made.options.constant_methods.values()))
    weights = sum(x.nbytes for x in captured.graph.module.state_dict().values())
    if precision is not Precision.FP32 and not captured.precision and size > 0.8 * weights > 100_000:
        yield f"The file is hardly smaller than the weights: {precision} missed large ones, or they are padded."
