"""Call methods that may share state in a mixed order, on one copy of the file and one of the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
from torch import nn

from ptekit.capture.flat import FlatModule
from ptekit.errors import PtekitError
from ptekit.isolation import borrowed
from ptekit.precision import Precision
from ptekit.runtime.session import Session
from ptekit.tensors import Tensors, fresh_copies
from ptekit.verify.compare import Gate, Trial, faults, mismatch
from ptekit.verify.gates import Criteria
from ptekit.verify.recording import Record
from ptekit.verify.subject import Subject

_ROUNDS = 6


def depend_on_one_another(subjects: Sequence[Subject]) -> bool:
    return len(subjects) > 1 and any(x.captured.graph.state or x.captured.lost_state for x in subjects)


def interleave(alone: Sequence[Record], criteria: Criteria) -> tuple[list[Record], list[str]]:
    """`alone` has the calls that each method passed by itself, whose inputs serve again. Also give the failures."""
    subjects = {own.subject.method: own.subject for own in alone}
    first = alone[0].subject
    calls: list[tuple[str, Trial]] = []
    eager = nn.ModuleDict({f"_{name}": FlatModule(own.captured.model) for name, own in subjects.items()})
    with borrowed(eager, copy_weights=True), closing(Session(first.binary, first.target, *subjects)) as session:
        for method, inputs in _order(alone):
            try:
                expected = fresh_copies(eager[f"_{method}"](*fresh_copies(inputs)))
            except Exception:
                break  # The model itself does not take this order, and may have changed its state meanwhile.
            name = f"{method} after {calls[-1][0]}" if calls else method
            try:
                actual = session.run(inputs, method)
            except PtekitError as error:
                return [], [f"On {name}, {error}"]
            if fault := mismatch(name, expected, actual, subjects[method].captured.signature.output_names):
                return [], [fault]
            calls.append((method, Trial(name, inputs, expected, actual)))
    return Record.in_turns(subjects, calls), list(_failures(subjects, calls, criteria))


def _order(alone: Sequence[Record]) -> Iterator[tuple[str, Tensors]]:
    """First as the user listed them, which is likely how they are meant to be called."""
    rng = np.random.default_rng(6)
    for number in range(_ROUNDS):
        for index in rng.integers(len(alone), size=len(alone) + 1) if number % 2 else range(len(alone)):
            trials = alone[index].trials
            yield alone[index].subject.method, trials[int(rng.integers(len(trials))) if number else 0].inputs


def _advice(precision: Precision) -> str:
    if precision.needs_calibration:
        return "Calibration sees only the initial state. Use -p int8-dynamic, or start the state at typical values."
    if precision.is_quantized or precision.is_narrow_float:
        return "Use a more exact precision, or accept the error with --min-sqnr."
    return "Methods share state only through the same buffer or attribute, and not through a view or a container."


def _failures(subjects: dict[str, Subject], calls: Sequence[tuple[str, Trial]], criteria: Criteria) -> Iterator[str]:
    for method, subject in subjects.items():
        # Each method's channels were judged when it ran alone.
        gate = Gate(criteria.least_db(subject.precision), margin_db=0, channel_margin_db=None)
        trials = [trial for name, trial in calls if name == method]
        if found := faults(trials, subject.captured.signature.output_names, gate):
            causes = (text for own in subjects.values() for text in own.captured.suspicions())
            advice = next(causes, _advice(subject.precision))
            yield f"With the methods called in turn, {found[0]}.\n  {advice}"
