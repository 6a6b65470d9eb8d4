"""Work out what the check expects while the worker is still compiling."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch

from ptekit.errors import PtekitError
from ptekit.verify.references import Case, References
from ptekit.verify.subject import Subject


@dataclass(frozen=True)
class Rehearsal:
    subject: Subject
    cases: Sequence[Case]
    notes: Sequence[str]

    def is_for(self, subject: Subject) -> bool:
        return subject.lowered_graph is self.subject.lowered_graph and not subject.doubtful


def rehearse(subject: Subject, samples: int, has_data: bool) -> Rehearsal | None:
    """A model with state must take its probes and then the data in one run. An error is left for the check to meet."""
    if subject.captured.graph.state or subject.captured.lost_state:
        return None
    notes: list[str] = []
    with suppress(PtekitError), ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(max(threads - 1, 1))  # A thread that shares the compiler's core would hold up the rest.
        with ExitStack() as first:  # One after the other, since each has its own copy of the weights.
            cases = list(References(subject, first).probes(samples, has_data, notes))
        return Rehearsal(subject, list(map(References(subject, stack).simulate, cases)), notes)
    return None
