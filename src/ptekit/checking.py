"""The check of an export's programs, of which there may be several attempts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ptekit.data import Dataset
from ptekit.evidence import Evidence
from ptekit.making import Made, Maker
from ptekit.report import CheckReport
from ptekit.verify.gates import Criteria
from ptekit.verify.rehearsal import Rehearsal, rehearse
from ptekit.verify.verdict import Verdict, verify
from ptekit.verify.writing import WritingCheck


@dataclass(frozen=True)
class Checker:
    maker: Maker
    criteria: Criteria
    is_on: bool
    _rehearsals: dict[str, Rehearsal | None] = field(default_factory=dict)

    @property
    def datasets(self) -> Mapping[str, Dataset]:
        return {name: method.dataset for name, method in self.maker.methods.items() if method.dataset}

    @cached_property
    def _writing(self) -> WritingCheck | None:
        maker = self.maker
        return WritingCheck(maker.corpus, self.criteria, maker.target, maker.progress) if maker.corpus else None

    def rehearse(self, made: Made) -> None:
        """For a program that is still being lowered."""
        if self.is_on and self._writing:
            self._writing.rehearse(made.graphs, made.plan.precision)
            return
        samples = self.criteria.samples_on(self.maker.target)
        for name in self.maker.methods if self.is_on else ():
            self._rehearsals[name] = rehearse(self.maker.subject(made, name), samples, name in self.datasets)

    def __call__(self, made: Made) -> Verdict:
        if not self.is_on:
            return Verdict(CheckReport(evidence=Evidence.NOT_RUN))
        subjects = [self.maker.subject(made, name) for name in self.maker.methods]
        ready = {x.method: own for x in subjects if (own := self._rehearsals.pop(x.method, None)) and own.is_for(x)}
        with self.maker.progress.stage("Check"):
            if self._writing:
                return self._writing(subjects)
            return verify(subjects, self.datasets, self.criteria, self.maker.progress, ready)
