"""What a report should warn of, although the file is right."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from ptekit.precision import Precision

if TYPE_CHECKING:
    from ptekit.capture import Captured
    from ptekit.making import Made
    from ptekit.targets.base import Target


def export_notes(methods: Collection[Captured], target: Target, made: Made) -> Iterator[str]:
    precision, delegation = made.plan.precision, made.lowered.delegation
    yield from (note for captured in methods for note in captured.notes)
    yield from (*made.notes, *made.lowered.notes)
    wide, floating = (sum(x.reason == "accuracy" for x in own) for own in (made.plan.widen, made.plan.keep_float))
    if wide or floating:
        widening = target.widening(precision)
        counts = {widening.precision if widening else None: wide, "float": floating}
        moved = ", ".join(f"{count} to {kind}" for kind, count in counts.items() if count)
        yield f"For accuracy, the plan widens operations: {moved}."
    if precision in target.relaxed.values():
        yield f"{target}'s compiler runs every float model in {precision}."
    if target.backend_id and delegation and (delegation.cpu_work or 0) > 0.5:
        yield f"Warning: most of the work, about {delegation.cpu_work:.0%}, is left on the CPU's slow kernels."
    binary = made.lowered.binary
    described = sum(getattr(x, "nbytes", 0) for x in made.options.constant_methods.values())
    size = len(binary.ptd) if binary.ptd else len(binary.pte) - described
    weights = sum(x.nbytes for captured in methods for x in captured.graph.module.state_dict().values())
    should_shrink = precision not in (Precision.FP32, Precision.TF32) and not any(x.precision for x in methods)
    if should_shrink and size > 0.8 * weights > 100_000:
        yield f"The file is hardly smaller than the weights: {precision} missed large ones, or they are padded."
