"""Observe and judge each method of a program, and then all of them together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ptekit.data import Dataset
from ptekit.errors import CheckError
from ptekit.progress import Progress
from ptekit.report import CheckReport
from ptekit.verify.gates import Criteria
from ptekit.verify.interleaved import depend_on_one_another, interleave
from ptekit.verify.judge import Judge
from ptekit.verify.observe import Observations
from ptekit.verify.recording import Record
from ptekit.verify.rehearsal import Rehearsal
from ptekit.verify.subject import Subject


@dataclass(frozen=True)
class Verdict:
    report: CheckReport
    seen: Sequence[Record] = ()
    blames_back_end: bool = False
    """Whether the file failed in a way that the loss of a narrower type does not explain."""


def verify(
    subjects: Sequence[Subject],
    datasets: Mapping[str, Dataset],
    criteria: Criteria,
    progress: Progress,
    rehearsals: Mapping[str, Rehearsal] = {},
) -> Verdict:
    reports, seen, is_wrong = {}, [], False
    for subject in subjects:
        dataset, samples = datasets.get(subject.method), criteria.samples_on(subject.target)
        try:
            seen.append(Observations(subject, dataset, samples, progress, rehearsals.get(subject.method)))
        except CheckError as error:
            assert error.check is not None
            reports[subject.method], is_wrong = error.check, True
        else:
            judge = Judge(subject, dataset, seen[-1], criteria)
            reports[subject.method] = judge.report()
            is_wrong |= bool(judge.back_end_failures)
    records = [Record(x.subject, x.trials[: x.probe_count], x.reference_graph, x.is_random) for x in seen]
    report = CheckReport.joined(reports)
    if depend_on_one_another(subjects) and not report.failures and not any(x.is_random for x in records):
        records, failures = interleave(records, criteria)
        report = CheckReport.model_validate(dict(report) | {"failures": tuple(failures)})
    return Verdict(report, records, is_wrong and subjects[0].target.evidence().is_of_the_file)
