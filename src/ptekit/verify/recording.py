"""Choose the golden cases among an export's calls, and what a later check will ask of them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ptekit.capture.quantized import without_rounding
from ptekit.evidence import Evidence
from ptekit.graph import Graph
from ptekit.quantize.simulation import simulating
from ptekit.verify.compare import Meter, Trial
from ptekit.verify.gates import Criteria
from ptekit.verify.golden import Index, write_golden
from ptekit.verify.rounding import with_rounding_loss
from ptekit.verify.subject import Subject

_MOST_BYTES = 32 << 20
_MOST_BYTES_PENDING = 512 << 20  # These cases are the file's only check.
_NEAR_EAGER_DB = 20.0
_BOTH_ROUND_DB = 3.0


@dataclass(frozen=True)
class Record:
    """The calls of one method that are to be saved."""

    subject: Subject
    trials: Sequence[Trial]
    reference_graph: Graph
    is_random: bool = False
    turns: tuple[int, ...] = ()

    @classmethod
    def in_turns(cls, subjects: Mapping[str, Subject], calls: Sequence[tuple[str, Trial]]) -> list[Record]:
        """`calls` has each method's name and trial, in the order in which they ran."""
        kept = calls[: len(_leading([trial for _, trial in calls], _MOST_BYTES))]
        turns = {name: tuple(turn for turn, (own, _) in enumerate(kept) if own == name) for name in subjects}
        return [
            cls(subjects[name], [kept[turn][1] for turn in own], subjects[name].captured.graph, turns=own)
            for name, own in turns.items()
            if own
        ]


def pack_golden(seen: Sequence[Record], criteria: Criteria) -> bytes:
    golden, digest = {}, hashlib.sha256(seen[0].subject.binary.pte).hexdigest()
    for own in seen:
        subject = own.subject
        is_pending = subject.target.evidence() is Evidence.NOT_RUN and not subject.precision.is_quantized
        room = _MOST_BYTES_PENDING if is_pending else _MOST_BYTES
        trials = own.trials if own.turns else _leading(own.trials, room // len(seen))
        if is_pending:
            measured = with_rounding_loss(trials, own.reference_graph)
            trials = [replace(trial, actual=trial.tolerated or trial.expected) for trial in measured]
        index = Index(
            program_sha256=digest,
            min_db=criteria.golden_db(subject.precision),
            cases=tuple(trial.name for trial in trials),
            inputs=len(trials[0].inputs),
            outputs=tuple(subject.captured.signature.output_names),
            pending=subject.precision if is_pending else None,
            is_random=own.is_random,
            turns=own.turns,
            repeat_db=() if own.is_random or own.turns else _repeat_db(subject, trials),
        )
        golden[subject.method] = index, [replace(trial, tolerated=trial.actual) for trial in trials]
    return write_golden(golden)


def _repeat_db(subject: Subject, trials: Sequence[Trial]) -> tuple[float, ...]:
    """Outside the ranges most of the error is clipping, which a right device repeats. Only rounding varies."""
    from_eager, from_clipped = (Meter(len(trials[0].actual)) for _ in range(2))
    for trial in trials if subject.is_calibrated else ():
        from_eager.add(trial.expected, trial.actual)
    if min(from_eager.sqnr_db()) >= _NEAR_EAGER_DB or subject.lowered_graph is None:
        return ()
    with simulating(without_rounding(subject.lowered_graph), subject.precision, subject.target) as clipped:
        for trial in trials:
            from_clipped.add(trial.actual, clipped(trial.inputs))
    # The target's kernels may also approximate, which a run that happened to be exact would not show.
    rounding_db = (min(db, subject.target.agreement_db) for db in from_clipped.sqnr_db())
    return tuple(max(round(db - subject.target.rounding_margin_db - _BOTH_ROUND_DB, 2), 0.0) for db in rounding_db)


def _leading(trials: Sequence[Trial], most_bytes: int) -> Sequence[Trial]:
    """Keep the trials that fit, and at least one. A program with state needs them unbroken and in order."""
    size = 0
    for case, trial in enumerate(trials):
        size += sum(x.nbytes for x in (*trial.inputs, *trial.expected, *trial.actual))
        if case and size > most_bytes:
            return trials[:case]
    return trials
