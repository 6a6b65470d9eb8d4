"""Make a quantized program accurate: search in simulation, and confirm on the file."""

from __future__ import annotations

from dataclasses import replace

from ptekit.binary import FORWARD
from ptekit.checking import Checker
from ptekit.making import Made, Maker
from ptekit.nodes import origin
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.quantize.embeddings import large_tables
from ptekit.repair import make_right, with_failure
from ptekit.repair.divergence import Divergence
from ptekit.repair.objective import Objective
from ptekit.repair.widening import Widener
from ptekit.report import CheckReport
from ptekit.verify.accuracy import FEW_SAMPLES
from ptekit.verify.verdict import Verdict

MOST_RETRIES = 2


def make_accurate(maker: Maker, plan: Plan, check: Checker) -> tuple[Made, Verdict]:
    made, verdict = _searched(maker, plan, check)
    if not verdict.report.failures or verdict.blames_back_end or not plan.precision.is_quantized or maker.quantizer:
        return made, verdict
    # Tables in float cost no time, but are often most of the file, so they come last.
    floats = [method.rewritten.module for method in maker.methods.values() if not method.captured.precision]
    lookups = [origin(x) for module in floats for table in large_tables(module) for x in table.users]
    sources = maker.operations.sources(number for number in lookups if number is not None)
    if (wider := made.plan.with_remedy("keep_float", sources, "accuracy")) == made.plan:
        return made, verdict
    retried = make_right(maker, wider, check)
    return (made, verdict) if retried[1].report.failures else retried


def _searched(maker: Maker, plan: Plan, check: Checker) -> tuple[Made, Verdict]:
    names = [
        name for name, x in maker.methods.items() if maker.is_tunable(name) and x.dataset and not x.dataset.is_random
    ]
    if corpus := maker.corpus:  # Its methods are searched as one, and need no data.
        names = [] if corpus.is_noise else [FORWARD]
    if not plan.precision.is_quantized or not names:
        return make_right(maker, plan, check)
    wideners: dict[str, Widener] = {}

    def widener(name: str) -> Widener:
        if corpus:
            return Widener(maker, list(maker.methods), Divergence(maker, corpus, check.criteria))
        return Widener(maker, [name], Objective(maker, name, plan.precision, check.criteria))

    def search(plan: Plan, names: list[str], **options: bool) -> Plan:
        with maker.progress.stage("Search"):
            for name in names:
                wideners[name] = wideners.get(name) or widener(name)
                plan = wideners[name].search(plan, **options)
        return plan

    # In 8 bits with dynamic ranges most models pass at once, and so pay for no survey.
    if plan.precision.needs_calibration or plan.precision is Precision.INT4:
        maker.graphs(plan)  # Calibration is a stage of its own.
        plan = search(plan, names)
    made, verdict = make_right(maker, plan, check)
    for _ in range(MOST_RETRIES):
        short = [name for name in names if _falls_short(verdict.report.methods.get(name, verdict.report))]
        if not short or verdict.blames_back_end:
            break
        # A loss that may be sampling noise is worth a wider type, but not float.
        if (wider := search(made.plan, short, tighten=True, may_float=bool(verdict.report.failures))) == made.plan:
            break
        retried, outcome = make_right(maker, wider, check)
        if outcome.report.failures and not verdict.report.failures:
            break
        made, verdict = replace(retried, notes=(*made.notes, *retried.notes)), outcome
    if any(own.objective.is_blind for own in wideners.values()):
        note = "The float model is all but certain on this data, as on its training set. New data may lose more."
        made = replace(made, notes=(*made.notes, note))
    culprits = [name for own in wideners.values() for name in own.culprits]
    if verdict.report.failures and not verdict.blames_back_end and culprits:
        blame = f"That is the best that the search reached. Most of the loss comes from {', '.join(culprits[:3])}."
        verdict = with_failure(verdict, blame, is_first=False)
    return made, verdict


def _falls_short(report: CheckReport) -> bool:
    is_over = any(own.samples >= FEW_SAMPLES and own.drop > own.max_drop for own in report.accuracy[-1:])
    return bool(report.failures) or is_over
