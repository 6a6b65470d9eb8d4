"""Run the eager model, the simulated graph and the file side by side, and keep what the verdict needs."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice

from ptekit.binary import Binary
from ptekit.capture import Captured
from ptekit.capture.flat import FlatModule
from ptekit.capture.graph import Graph
from ptekit.capture.quantized import without_rounding
from ptekit.data import Dataset
from ptekit.errors import CheckError, PtekitError, explained
from ptekit.evidence import Evidence
from ptekit.integer_io import IntegerIo
from ptekit.isolation import Runner, running
from ptekit.nodes import source_line
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.report import CheckReport, Latency
from ptekit.rewrites.sizes import dynamic_squeezes
from ptekit.runtime.session import Session
from ptekit.targets.base import Target
from ptekit.tensors import Tensors
from ptekit.verify.accuracy import Scoreboard
from ptekit.verify.compare import Meter, Trial, mismatch
from ptekit.verify.probes import probes
from ptekit.verify.simulation import simulator

_FRESH_INPUTS = 3
_FRESH_INPUTS_WITHOUT_DATA = 12  # They stand in for data in the SQNR of a quantized program.
_SAMPLES_KEPT = 8


@dataclass(frozen=True)
class Subject:
    """A method of a program, and what it was made from."""

    binary: Binary
    method: str
    target: Target
    precision: Precision
    captured: Captured
    lowered_graph: Graph | None
    """What went into the compiler, if known. For a quantized program this is the simulation."""
    integer_io: IntegerIo = field(default_factory=IntegerIo)


class Observations:
    """All three run the same calls in the same order, so that their states keep step."""

    def __init__(self, subject: Subject, dataset: Dataset | None, samples: int, progress: Progress) -> None:
        self.subject, self._evidence = subject, subject.target.evidence()
        self._names = subject.captured.signature.output_names
        classes = dataset.reader.classes if dataset else None
        self.on_probes, self.on_data = Meter(len(self._names)), Meter(len(self._names))
        self.scores = Scoreboard(subject.captured, classes, self._evidence)
        self.simulated_scores = Scoreboard(subject.captured, classes, Evidence.SIMULATED)
        self.trials: list[Trial] = []
        """Eager against the file: on every probe, then on the first few samples."""
        self.simulated: list[Tensors] = []
        self.notes: list[str] = []
        self.inputs_run = 0
        self.latency: Latency | None = None
        with ExitStack() as stack:
            session = self._set_up(stack)
            self._probe(samples, dataset is not None, progress)
            self.probe_count = self.inputs_run
            if dataset is not None:
                self._sample(dataset, samples, progress)
            if session and self._evidence is Evidence.RAN:
                self.latency = session.measure(subject.integer_io.encode(subject.captured.graph.example))

    def _set_up(self, stack: ExitStack) -> Session | None:
        subject, graph = self.subject, self.subject.lowered_graph
        self._eager = stack.enter_context(running(FlatModule(subject.captured.model), copy_weights=True))
        self._simulate: Runner | None = None
        self._run: Runner
        if graph and self._evidence.is_of_the_graph:
            self._run = stack.enter_context(running(simulator(graph, subject.precision, subject.target)))
            return None
        if subject.captured.precision:
            # Here eager is the simulation, and the yardstick needs a float model in its place.
            graph = without_rounding(graph or subject.captured.graph)
        if graph and subject.precision.is_quantized:
            self._simulate = stack.enter_context(running(simulator(graph, subject.precision, subject.target)))
        session = stack.enter_context(closing(Session(subject.binary, subject.target, subject.method)))
        self._run = lambda inputs: subject.integer_io.decode(session.run(subject.integer_io.encode(inputs)))
        return session

    def _probe(self, samples: int, has_data: bool, progress: Progress) -> None:
        stands_for_data = self.subject.precision.is_quantized and not has_data
        fresh = min(samples, _FRESH_INPUTS_WITHOUT_DATA if stands_for_data else _FRESH_INPUTS)
        cases = probes(self.subject.captured, self._eager, fresh, self.notes)
        for name, inputs, expected in progress.count(cases, "input"):
            self.on_probes.add(expected, self._try_file(name, inputs, expected, keep=True))

    def _sample(self, dataset: Dataset, samples: int, progress: Progress) -> None:
        # Where an emulator can run only a few samples, simulation covers all of them.
        is_too_slow = self._evidence is not Evidence.RAN and len(dataset.sources) > samples
        can_tell = self.scores.has_metric and not dataset.is_random and not self.subject.captured.precision
        simulate = self._simulate if is_too_slow and can_tell else None
        for index, sample in enumerate(progress.count(islice(dataset, None if simulate else samples), "sample")):
            with explained("the model does not run on a sample of the data"):
                expected = self._eager(sample.inputs)
            is_kept = index < min(samples, _SAMPLES_KEPT)
            if index < samples:
                actual = self._try_file("a sample of the data", sample.inputs, expected, keep=is_kept)
                self.on_data.add(expected, actual)
                self.scores.add(sample, expected, actual)
            if simulate:
                self.simulated_scores.add(sample, expected, self.simulated[-1] if is_kept else simulate(sample.inputs))

    def _rank_advice(self) -> str:
        for node, _ in dynamic_squeezes(self.subject.captured.graph.module.graph):
            return (
                f".\n  A program's ranks are fixed, but squeeze drops a dynamic size of 1, at {source_line(node)}\n"
                "  Name the axis to drop, as in squeeze(-1), or start the range at 2."
            )
        return ""

    def _try_file(self, name: str, inputs: Tensors, expected: Tensors, *, keep: bool) -> Tensors:
        try:
            with explained("the graph does not run"):
                actual = self._run(inputs)
            fault = mismatch(name, expected, actual, self._names)
            fault = fault and fault + self._rank_advice()
        except PtekitError as error:
            fault = f"On {name}, {error}"
        if fault:
            raise CheckError(fault, CheckReport(evidence=self._evidence, failures=(fault,)))
        self.inputs_run += 1
        if keep:
            self.trials.append(Trial(name, inputs, expected, actual))
            if self._simulate:
                with explained(f"the quantized graph does not run on {name}"):
                    self.simulated.append(self._simulate(inputs))
        return actual
