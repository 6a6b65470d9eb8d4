"""The check: run the serialized bytes, and judge them against the eager float model."""

from __future__ import annotations

from dataclasses import dataclass

from ptekit.data import Dataset
from ptekit.errors import CheckError
from ptekit.progress import Progress
from ptekit.report import CheckReport
from ptekit.verify.gates import Criteria
from ptekit.verify.golden import pack_golden
from ptekit.verify.judge import Judge
from ptekit.verify.observe import Observations, Subject

_MOST_FAILURES_SHOWN = 4


@dataclass(frozen=True)
class Verdict:
    report: CheckReport
    golden: bytes = b""


def verify(subject: Subject, dataset: Dataset | None, criteria: Criteria, progress: Progress) -> Verdict:
    try:
        seen = Observations(subject, dataset, criteria.samples or subject.target.check_samples, progress)
    except CheckError as error:
        assert error.check is not None
        return Verdict(error.check)
    names, min_db = subject.captured.signature.output_names, criteria.golden_db(subject.precision)
    golden = pack_golden(subject.pte, seen.trials[: seen.probe_count], names, min_db)
    return Verdict(Judge(subject, dataset, seen, criteria).report(), golden)


def require_pass(report: CheckReport, outcome: str) -> None:
    if report.failures:
        raise CheckError("\n  ".join([outcome, *report.failures[:_MOST_FAILURES_SHOWN]]), report)
