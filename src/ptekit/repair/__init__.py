"""Make and check a program. Where the back end gets an operation wrong or cannot run it, revise the plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torch import fx

from ptekit.checking import Checker
from ptekit.errors import PtekitError, UnlowerableError
from ptekit.making import Made, Maker
from ptekit.nodes import source_line
from ptekit.plan import Plan, Remedy
from ptekit.repair.probing import Prober
from ptekit.tensors import tensors_in
from ptekit.upstream.torch_internals import depends_on_values
from ptekit.verify.verdict import Verdict

MOST_REPAIRS = 8
_DESCRIPTIONS: dict[Remedy, str] = {
    "keep_on_cpu": "keeps it on the CPU",
    "decompose": "decomposes it",
    "keep_float": "leaves it in float",
}


def make_right(maker: Maker, plan: Plan, check: Checker) -> tuple[Made, Verdict]:
    """A check that still fails is returned, and names the operation to blame if one was found."""
    notes: list[str] = []
    repaired: Counter[str] = Counter()
    while True:
        try:
            made = maker.make(plan, check.rehearse)
        except UnlowerableError as error:
            outcome: tuple[Made, Verdict] | UnlowerableError = error
        else:
            notes += made.notes
            outcome, plan = (replace(made, notes=tuple(notes)), check(made)), made.plan
            if not outcome[1].blames_back_end:
                return outcome
        if maker.corpus:  # The search for a fault runs parts of a graph, and a cache exists only in the whole.
            return _give_up(outcome, None)
        with maker.progress.stage("Repair"):
            prober = Prober(maker, outcome[0] if isinstance(outcome, tuple) else None)
            if repaired.total() >= MOST_REPAIRS:
                return _give_up(outcome, None)
            known = None if isinstance(outcome, tuple) else outcome.operation
            if (number := prober.first_fault(plan) if known is None else known) is None:
                return _give_up(outcome, None)
            ref, line = maker.operations.refs[number], source_line(maker.operations.nodes[number])
            place = f"{ref} ({line})" if line else str(ref)
            remedies = next(_remedies_that_work(prober, plan, number), None)
            if remedies is None:
                return _give_up(outcome, _blame(place, maker.operations.nodes[number]))
        # Faults come in families, and each search takes many compiles.
        relatives = [index for index, other in enumerate(maker.operations.refs) if other.operator == ref.operator]
        is_family = repaired[ref.operator] >= 2
        plan = prober.revised(plan, remedies, relatives if is_family else [number])
        repaired[ref.operator] += 1
        notes.append(
            f"{maker.target} {'gets' if prober.runs else 'cannot run'} {place}{' wrong' if prober.runs else ''}. "
            f"The plan {' and '.join(map(_DESCRIPTIONS.__getitem__, remedies))}"
            f"{', and every other use of that operator' if is_family else ''}."
        )


def _remedies_that_work(prober: Prober, plan: Plan, number: int) -> Iterator[tuple[Remedy, ...]]:
    """The cheapest at run time first. Placement alone has been tried already for a fault in lowering."""
    candidates: list[tuple[Remedy, ...]] = [("keep_float",)] if plan.precision.is_quantized else []
    has_delegate = prober.maker.target.backend_id is not None
    candidates += [("keep_on_cpu",)] if has_delegate and prober.runs else []
    candidates += [("decompose",)]
    candidates += [("decompose", "keep_on_cpu")] if has_delegate else []
    return (own for own in candidates if prober.is_right(prober.revised(plan, own, [number]), number))


def _blame(place: str, node: fx.Node) -> str:
    advice = "Write that part another way."
    values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    if any(map(depends_on_values, (*values, *(size for x in tensors_in(values) for size in x.shape)))):
        advice = (
            "A size there depends on a tensor's values. Use a mask, or bound the size, as with torch._check(n <= 100)."
        )
    return f"The first operation at fault is {place}, and no repair helps. {advice}"


def _give_up(outcome: tuple[Made, Verdict] | UnlowerableError, blame: str | None) -> tuple[Made, Verdict]:
    if isinstance(outcome, UnlowerableError):
        raise PtekitError(f"{blame}\n  {str(outcome).splitlines()[0]}") if blame else outcome
    made, verdict = outcome
    return made, with_failure(verdict, blame, is_first=True) if blame else verdict


def with_failure(verdict: Verdict, text: str, *, is_first: bool) -> Verdict:
    first, *others = verdict.report.failures
    failures = (text, first, *others) if is_first else (first, text, *others)
    return replace(verdict, report=verdict.report.model_copy(update={"failures": failures}))
