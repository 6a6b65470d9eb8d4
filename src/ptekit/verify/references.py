"""What a file is compared with: the eager model and, if it is quantized, the simulated graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

from ptekit.capture.flat import FlatModule
from ptekit.capture.quantized import without_rounding
from ptekit.errors import explained
from ptekit.isolation import Runner, running
from ptekit.quantize.simulation import simulating
from ptekit.tensors import Tensors
from ptekit.verify.noise import draws_noise, still_graph, still_reference
from ptekit.verify.probes import probes, stand_ins_for_data
from ptekit.verify.subject import Subject

_FRESH_INPUTS = 3
# With no data, made-up inputs give a quantized program's SQNR: this many, or enough for so many values of each output.
_MOST_STAND_INS, _ENOUGH_VALUES = 12, 1 << 16


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Tensors
    expected: Tensors
    wants_simulation: bool = True
    simulated: Tensors | None = None


class References:
    """Each is set up at its first use, and lasts as long as `stack`."""

    def __init__(self, subject: Subject, stack: ExitStack) -> None:
        self._subject, self._stack = subject, stack
        self.is_random = draws_noise(graph := subject.captured.graph)
        self.graph = still_reference(graph) if self.is_random else graph
        self.has_simulation = subject.precision.is_quantized and bool(
            subject.lowered_graph or subject.captured.precision
        )
        self.has_simulation &= not (subject.lowered_graph and subject.target.evidence().is_of_the_graph)

    @cached_property
    def eager(self) -> Runner:
        module = self.graph.module if self.is_random else FlatModule(self._subject.captured.model)
        return self._stack.enter_context(running(module, copy_weights=True))

    @cached_property
    def lowered_graph(self) -> Runner:
        """Stands in for the file where that cannot run here, and is otherwise the simulation."""
        subject, graph = self._subject, self._subject.lowered_graph
        graph = still_graph(graph) if graph and self.is_random else graph
        if subject.captured.precision and self.has_simulation:
            # Here eager is the simulation, and the yardstick needs a float model in its place.
            graph = without_rounding(graph or subject.captured.graph)
        assert graph is not None
        return self._stack.enter_context(simulating(graph, subject.precision, subject.target))

    def simulate(self, case: Case) -> Case:
        if not (case.wants_simulation and self.has_simulation):
            return case
        run = self.lowered_graph
        with explained(f"the quantized graph does not run on {case.name}"):
            return replace(case, simulated=run(case.inputs))

    def probes(self, samples: int, has_data: bool, notes: list[str]) -> Iterator[Case]:
        subject, captured, eager = self._subject, self._subject.captured, self.eager
        if self.is_random:  # So that the state of what stands for eager is protected from rejected inputs.
            captured = replace(captured, model=replace(captured.model, module=self.graph.module))
        fresh = min(samples, _FRESH_INPUTS)
        for name, inputs, expected in probes(captured, eager, fresh, notes, subject.doubtful):
            yield Case(name, inputs, expected)
        if subject.precision.is_quantized and not has_data:
            values = max(min(x.numel() for x in expected), 1)
            for name, inputs, expected in stand_ins_for_data(
                captured, eager, min(samples, _MOST_STAND_INS, _ENOUGH_VALUES // values) - fresh
            ):
                yield Case(name, inputs, expected, wants_simulation=False)
