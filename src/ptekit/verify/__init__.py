"""The check: run the serialized bytes, and judge them against the eager float model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ptekit.data import Dataset
from ptekit.errors import CheckError
from ptekit.progress import Progress
from ptekit.report import Accuracy, CheckReport, OutputError
from ptekit.tensors import Tensors
from ptekit.verify.compare import Meter, Trial, faults, powers
from ptekit.verify.gates import Criteria, float_gate, simulation_gate
from ptekit.verify.golden import pack_golden
from ptekit.verify.observe import Observations, Subject, observe
from ptekit.verify.rounding import with_rounding_loss

_GOLDEN_QUANTIZED_DB = 40.0
_OTHER_TARGET = "Try -t portable, to tell a fault of the back end from one of the capture."


@dataclass(frozen=True)
class Verdict:
    report: CheckReport
    golden: bytes = b""


def verify(subject: Subject, dataset: Dataset | None, criteria: Criteria, progress: Progress) -> Verdict:
    try:
        seen = observe(subject, dataset, criteria.samples or subject.target.check_samples, progress)
    except CheckError as error:
        assert error.check is not None
        return Verdict(error.check)
    names, is_quantized = subject.captured.signature.output_names, subject.precision.is_quantized
    has_data = dataset is not None and not dataset.is_random
    sqnr_db = (seen.on_data if has_data else seen.on_probes).sqnr_db()
    boards = [seen.scores, seen.simulated_scores] if has_data else []
    accuracy = [result for board in boards if (result := board.result(criteria.max_drop))]
    notes = [*(dataset.notes if dataset else ()), *seen.notes]
    if not is_quantized:
        failures = list(_float_failures(subject, seen, criteria))
    elif dataset is not None and dataset.is_random:
        failures = list(_simulation_failures(subject, seen))
        notes.append(
            "Ranges come from made-up inputs, and accuracy was not judged. Use real data before you ship this."
        )
    else:
        failures = [
            *_accuracy_failures(subject, seen, accuracy, sqnr_db, criteria, notes),
            *_simulation_failures(subject, seen),
        ]
    outputs = zip(names, sqnr_db, _against_simulation(seen, len(names)), strict=True)
    report = CheckReport(
        evidence=subject.target.evidence(),
        inputs_run=seen.inputs_run,
        outputs=tuple(OutputError(name=n, sqnr_db=round(a, 2), simulation_db=b and round(b, 2)) for n, a, b in outputs),
        accuracy=tuple(accuracy),
        latency=seen.latency,
        notes=tuple(dict.fromkeys(notes)),
        failures=tuple(failures),
    )
    min_db = _GOLDEN_QUANTIZED_DB if is_quantized else criteria.least_db(subject.precision)
    count = seen.probe_count
    return Verdict(report, pack_golden(subject.pte, seen.inputs[:count], seen.trials[:count], names, min_db))


def require_pass(report: CheckReport, outcome: str) -> None:
    if report.failures:
        raise CheckError("\n  ".join([outcome, *report.failures[:4]]), report)


def _float_failures(subject: Subject, seen: Observations, criteria: Criteria) -> Iterator[str]:
    names, gate = subject.captured.signature.output_names, float_gate(subject.precision, criteria)
    # The yardstick is costly, and most programs pass without it.
    if not faults(seen.trials, names, gate):
        return
    if found := faults(with_rounding_loss(seen.trials, seen.inputs, subject.captured.graph), names, gate):
        exact = subject.target.precisions()[0]
        advice = (
            _OTHER_TARGET if subject.precision is exact else f"Use -p {exact}, or accept the error with --min-sqnr."
        )
        yield f"Against the eager model, {'; '.join(found[:3])}.\n  {advice}"


def _simulation_failures(subject: Subject, seen: Observations) -> Iterator[str]:
    trials = list(map(_against_the_nearer, seen.trials, seen.simulated))
    if found := faults(trials, subject.captured.signature.output_names, simulation_gate(subject.target)):
        yield (
            f"Against the simulated quantized graph, {'; '.join(found[:3])}.\n"
            f"  That is more than rounding explains: {subject.target} computes something else. Use another precision."
        )


def _against_the_nearer(trial: Trial, simulated: Tensors) -> Trial:
    """Straying toward the float model is no fault: XNNPACK picks a dynamic range per row, the simulation per tensor."""
    pairs = [
        sorted(references, key=lambda reference: float(powers(reference, actual)[1].sum()))
        for actual, *references in zip(trial.actual, simulated, trial.expected, strict=True)
    ]
    nearer, farther = zip(*pairs, strict=True)
    return Trial(trial.name, nearer, trial.actual, farther)


def _accuracy_failures(
    subject: Subject,
    seen: Observations,
    accuracy: Sequence[Accuracy],
    sqnr_db: Sequence[float],
    criteria: Criteria,
    notes: list[str],
) -> Iterator[str]:
    precision, names = subject.precision, subject.captured.signature.output_names
    wider = " or ".join(
        f"-p {other}" for other in subject.target.precisions() if other is not precision and not other.needs_calibration
    )
    use_wider = f"Use {wider}, or accept" if wider else "Accept"
    # The last entry has the most samples.
    has_metric = bool(accuracy) and seen.scores.is_informative(accuracy[-1])
    if not accuracy:
        notes.append("Task accuracy was not measured: that needs --data, and class labels or a metric.")
    elif not has_metric:
        notes.append("The float model scores near chance on this data, so the outputs were judged by SQNR instead.")
    elif over := [result for result in accuracy if result.drop_interval[0] > criteria.max_drop]:
        yield (
            f"{precision} loses {over[-1].drop:.1f} points of {over[-1].metric} on your {over[-1].samples} samples "
            f"(budget: {criteria.max_drop:g}).\n  {use_wider} the loss with --max-drop {math.ceil(over[-1].drop)}."
        )
    elif accuracy[-1].drop > criteria.max_drop:
        notes.append("The measured loss is over the budget, but within sampling noise. More data would settle it.")
    # Top-1 speaks for the first output only, and the user's own metric for all. An explicit floor holds regardless.
    covered = (
        0 if not has_metric or criteria.min_sqnr is not None else len(names) if subject.captured.model.metric else 1
    )
    least = criteria.least_db(precision)
    if low := sorted((db, name) for name, db in list(zip(names, sqnr_db, strict=True))[covered:] if db < least):
        db, name = low[0]
        flag = f"--min-sqnr {math.floor(db)}" if math.isfinite(db) else "--no-check"
        yield f"In {precision}, {name} reaches {db:.1f} dB against the eager model, and needs {least:g}.\n  {use_wider} the error with {flag}."


def _against_simulation(seen: Observations, outputs: int) -> Sequence[float | None]:
    meter = Meter(outputs)
    for trial, simulated in zip(seen.trials, seen.simulated, strict=False):
        meter.add(simulated, trial.actual)
    return meter.sqnr_db() if seen.simulated else [None] * outputs
