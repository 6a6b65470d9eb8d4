"""Make a quantized program accurate: search in simulation, and confirm on the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ptekit.making import Made, Maker
from ptekit.plan import Plan
from ptekit.repair import make_right, with_failure
from ptekit.repair.widening import Widener
from ptekit.verify import Verdict
from ptekit.verify.gates import Criteria

MOST_RETRIES = 2


def make_accurate(
    maker: Maker, plan: Plan, criteria: Criteria, check: Callable[[Made], Verdict]
) -> tuple[Made, Verdict]:
    names = [
        name for name, x in maker.methods.items() if maker.is_tunable(name) and x.dataset and not x.dataset.is_random
    ]
    if not plan.precision.is_quantized or not names:
        return make_right(maker, plan, check)
    wideners: dict[str, Widener] = {}

    def search(plan: Plan, names: list[str], tighten: bool) -> Plan:
        with maker.progress.stage("Search"):
            for name in names:
                wideners[name] = wideners.get(name) or Widener(maker, name, plan, criteria)
                plan = wideners[name].search(plan, tighten=tighten)
        return plan

    # With dynamic ranges most models pass at once, and so pay for no survey.
    if plan.precision.needs_calibration:
        maker.graphs(plan)  # Calibration is a stage of its own.
        plan = search(plan, names, False)
    made, verdict = make_right(maker, plan, check)
    for _ in range(MOST_RETRIES):
        failed = [name for name in names if verdict.report.methods.get(name, verdict.report).failures]
        if verdict.blames_back_end or (wider := search(made.plan, failed, True) if failed else made.plan) == made.plan:
            break
        notes = made.notes
        made, verdict = make_right(maker, wider, check)
        made = replace(made, notes=(*notes, *made.notes))
    if any(widener.objective.is_blind for widener in wideners.values()):
        note = "The float model is all but certain on this data, as on its training set. New data may lose more."
        made = replace(made, notes=(*made.notes, note))
    culprits = [name for widener in wideners.values() for name in widener.culprits]
    if verdict.report.failures and not verdict.blames_back_end and culprits:
        blame = f"That is the best that the search reached. Most of the loss comes from {', '.join(culprits[:3])}."
        verdict = with_failure(verdict, blame, is_first=False)
    return made, verdict
