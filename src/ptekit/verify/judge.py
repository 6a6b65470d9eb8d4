"""Apply the gates to what was observed, and word each failure with its fix."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from ptekit.data import Dataset
from ptekit.evidence import Evidence
from ptekit.precision import Precision
from ptekit.report import CheckReport, OutputError
from ptekit.tensors import Tensors
from ptekit.verify.accuracy import FEW_SAMPLES
from ptekit.verify.compare import Meter, Trial, faults, lost_channels, powers
from ptekit.verify.gates import CHANNEL_ALLOWANCE_DB, MOST_LOST_SHARE, TINY, Criteria, float_gate, simulation_gate
from ptekit.verify.observe import Observations
from ptekit.verify.rounding import with_rounding_loss
from ptekit.verify.subject import Subject


class Judge:
    def __init__(self, subject: Subject, dataset: Dataset | None, seen: Observations, criteria: Criteria) -> None:
        self._subject, self._seen, self._criteria = subject, seen, criteria
        self._names = subject.captured.signature.output_names
        self._is_on_noise = dataset is not None and dataset.is_random
        self._has_data = has_data = dataset is not None and not dataset.is_random
        self._sqnr_db = (seen.on_data if has_data else seen.on_probes).sqnr_db()
        if unseen := seen.unseen_calls:  # Ranges flatter the samples that set them.
            self._sqnr_db = list(map(min, self._sqnr_db, seen.on_unseen.sqnr_db()))
        boards = (seen.scores, seen.simulated_scores) if has_data else ()
        self._accuracy = [result for board in boards if (result := board.result(criteria.points, unseen))]
        self._notes = [*(dataset.notes if dataset else ()), *seen.notes]
        if has_data and subject.is_calibrated and not unseen:
            self._notes.append("All the data also set the ranges, so new data may lose more. Give 64 samples or more.")
        if any(x.numel() and x.isnan().all() for trial in seen.trials[:1] for x in trial.expected):
            self._notes.append("On the example, an output of the eager model is all NaN. Are its weights sound?")
        if subject.target.evidence() is Evidence.NOT_RUN:
            self._notes.append(
                f"To finish, take the saved files to a machine for {subject.target}, and run 'ptekit check' there."
            )

    def report(self) -> CheckReport:
        failures = (*self._accuracy_failures(), *self.back_end_failures)
        outputs = zip(self._names, self._sqnr_db, self._sqnr_against_simulation(), strict=True)
        return CheckReport(
            evidence=self._subject.target.evidence(),
            inputs_run=self._seen.inputs_run,
            outputs=tuple(OutputError(name=name, sqnr_db=db, simulation_db=other) for name, db, other in outputs),
            accuracy=tuple(self._accuracy),
            latency=self._seen.latency,
            notes=tuple(dict.fromkeys(self._notes)),
            failures=failures,
        )

    @cached_property
    def back_end_failures(self) -> tuple[str, ...]:
        """Those that the loss of a narrower type does not explain."""
        return tuple(self._simulation_failures() if self._subject.precision.is_quantized else self._float_failures())

    def _float_failures(self) -> Iterator[str]:
        subject, trials = self._subject, self._seen.trials
        gate = float_gate(subject.precision, self._criteria)
        # The yardstick is costly, and most programs pass without it.
        if not faults(trials, self._names, gate):
            return
        if found := faults(with_rounding_loss(trials, self._seen.reference_graph), self._names, gate):
            exact = subject.target.most_exact
            other = "another target" if subject.precision is exact else f"-p {exact}"
            advice = f"Use {other}, or accept the error with --min-sqnr."
            if subject.precision is Precision.FP32:
                advice = "\n  ".join(subject.captured.suspicions()) or (
                    "Try another target." if subject.lowered_graph else "Was the file made from these very weights?"
                )
            elif all(x.abs().max() < TINY for x in trials[0].expected if x.is_floating_point() and x.numel()):
                advice = f"The outputs are below {TINY:g}, where float16 runs out of digits. Are the weights trained?"
            yield f"Against the eager model, {'; '.join(found[:3])}.\n  {advice}"
        elif min(self._sqnr_db) < gate.min_db:
            self._notes.append("An output is below the SQNR gate, but eager itself loses about as much to rounding.")

    def _accuracy_failures(self) -> Iterator[str]:
        if not self._subject.precision.is_quantized:
            return
        if self._is_on_noise:
            self._notes.append("The data was made up, so accuracy was not judged. Use real data before you ship this.")
            if not self._seen.simulated and self._subject.lowered_graph is None:
                yield "Made-up data shows nothing about a quantized file that was exported earlier. Pass real data."
        else:
            yield from self._budget_failures()
            # A model that came quantized lost its accuracy earlier, and only the back end's rounding is left to judge.
            if not self._subject.captured.precision or self._criteria.min_sqnr is not None:
                yield from self._sqnr_failures()
                yield from self._channel_failures()

    def _simulation_failures(self) -> Iterator[str]:
        trials = [against_the_nearer(*pair) for pair in self._seen.simulated]
        if found := faults(trials, self._names, simulation_gate(self._subject.target)):
            yield (
                f"Against the simulated quantized graph, {'; '.join(found[:3])}.\n"
                f"  That is beyond rounding: {self._subject.target} computes something else. Use another precision."
            )

    def _budget_failures(self) -> Iterator[str]:
        budget = self._criteria.points
        if not self._accuracy:
            self._notes.append("Task accuracy was not measured: that needs data, and class names, labels or a metric.")
        elif not self._seen.scores.is_informative(self._accuracy[-1]):
            self._notes.append("The float model scores near chance on this data, so SQNR was judged instead.")
        elif over := [x for own in self._accuracy for x in (own.unseen, own) if x and x.drop_interval[0] > budget]:
            worst = over[-1]
            fix = self._advice(f"--max-drop {math.ceil(worst.drop)}")
            yield f"{self._subject.precision} {worst.loss_text()}.\n  {fix}"
        elif self._accuracy[-1].drop > budget:
            self._notes.append("The loss is over the budget, but within sampling noise. More data would settle it.")
        elif self._accuracy[-1].samples < FEW_SAMPLES:
            self._notes.append("So few samples can reveal only a large loss of accuracy.")

    def _sqnr_failures(self) -> Iterator[str]:
        least = self._criteria.least_db(self._subject.precision)
        judged = list(zip(self._sqnr_db, self._names, strict=True))[self._outputs_under_metric() :]
        if low := [(db, name) for db, name in judged if db < least]:
            db, name = min(low)
            fix = f"--min-sqnr {math.floor(db)}" if math.isfinite(db) else "--no-check"
            yield f"Against the eager model, {name} reaches {db:.1f} dB, and needs {least:g}.\n  {self._advice(fix)}"

    def _channel_failures(self) -> Iterator[str]:
        """Boxes in pixels beside scores from 0 to 1: the whole looks fine although every score rounds to zero."""
        seen, least = self._seen, self._criteria.least_db(self._subject.precision) - CHANNEL_ALLOWANCE_DB
        for index in range(self._outputs_under_metric(), len(self._names)):
            lost, count, axis = lost_channels(
                seen.trials[seen.probe_count :] if self._has_data else seen.trials, index, least
            )
            finding = f"Along axis {axis} of {self._names[index]}, {lost} of {count} channels are below {least:g} dB."
            if lost > MOST_LOST_SHARE * count and self._sqnr_db[index] >= least + CHANNEL_ALLOWANCE_DB:
                yield f"{finding} Larger ones probably take the range.\n  {self._advice('a lower --min-sqnr')}"
            elif lost:
                self._notes.append(finding)

    def _outputs_under_metric(self) -> int:
        """Top-1 speaks for the first output, and the model's own metric for all. An explicit floor holds regardless."""
        if not self._accuracy or self._criteria.min_sqnr is not None:
            return 0
        fullest = self._accuracy[-1]
        # On a handful of samples even a ruined model's loss is within sampling noise.
        is_unsettled = fullest.samples < FEW_SAMPLES and fullest.drop_interval[0] <= fullest.max_drop < fullest.drop
        if is_unsettled or not self._seen.scores.is_informative(fullest):
            return 0
        return len(self._names) if self._subject.captured.model.metric else 1

    def _advice(self, option: str) -> str:
        if not self._has_data and self._subject.precision.needs_calibration:
            return "Made-up inputs may lie outside the ranges that the file was calibrated for. Pass --data."
        return advice(self._subject.target.precisions(), self._subject.precision, option)

    def _sqnr_against_simulation(self) -> Sequence[float | None]:
        meter = Meter(len(self._names))
        for trial, simulated in self._seen.simulated:
            meter.add(simulated, trial.actual)
        return (
            meter.sqnr_db()
            if self._seen.simulated and not self._subject.captured.precision
            else [None] * len(self._names)
        )


def advice(offered: Sequence[Precision], own: Precision, option: str) -> str:
    more_exact = list(takewhile(lambda other: other is not own, offered))
    # The nearest that is more exact, and those that need no ranges.
    others = (p for p in offered if p not in (own, Precision.INT4))
    wider = [f"-p {p}" for p in others if not p.needs_calibration or p in more_exact[-1:]]
    return (
        f"Use {' or '.join(reversed(wider))}, or accept that with {option}." if wider else f"Accept that with {option}."
    )


def against_the_nearer(trial: Trial, simulated: Tensors) -> Trial:
    """Straying toward the float model is no fault: XNNPACK picks a dynamic range per row, the simulation per tensor."""
    pairs = [
        sorted(references, key=lambda reference: float(powers(reference, actual)[1].sum()))
        for actual, *references in zip(trial.actual, simulated, trial.expected, strict=True)
    ]
    nearer, farther = zip(*pairs, strict=True)
    return replace(trial, expected=nearer, tolerated=farther)
