"""`-p auto`: the fastest of the target's precisions that passes the check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ptekit.capture import Captured
from ptekit.errors import NothingToQuantizeError, PtekitError, UsageError
from ptekit.making import Made
from ptekit.models import language_of
from ptekit.nodes import is_layer, operator_name, work
from ptekit.precision import Precision
from ptekit.targets.base import Target
from ptekit.verify.verdict import Verdict


def candidates(target: Target, methods: Mapping[str, Captured], *, has_data: bool) -> Sequence[Precision]:
    layers = [node for own in methods.values() for node in own.graph.module.graph.nodes if is_layer(node)]
    linear = sum(work(node) for node in layers if operator_name(node) == "aten::linear")
    ordered = target.fastest_first(is_mostly_linear=2 * linear >= sum(map(work, layers)))
    if language_of(own.model for own in methods.values()):
        return [own for own in reversed(target.precisions()) if own in target.generates_in]
    return [own for own in ordered if has_data or not own.needs_calibration] or ordered[:1]


def first_that_passes(
    precisions: Sequence[Precision | None], attempt: Callable[[Precision | None], tuple[Made, Verdict]]
) -> tuple[Made, Verdict]:
    """The last is given whether it passes or not."""
    notes = []
    for precision in precisions[:-1]:
        try:
            made, verdict = attempt(precision)
        except UsageError:
            raise
        except PtekitError as error:
            if not isinstance(error, NothingToQuantizeError):
                notes.append(f"{precision} was tried first: {str(error).splitlines()[0]}")
            continue
        if not verdict.report.failures:
            break
        notes.append(f"{precision} was tried first. {verdict.report.failures[0].splitlines()[0]}")
    else:
        made, verdict = attempt(precisions[-1])
    return replace(made, notes=(*notes, *made.notes)), verdict
