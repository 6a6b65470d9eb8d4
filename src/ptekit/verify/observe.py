"""Run the eager model, the simulated graph and the file side by side, and keep what the verdict needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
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
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.report import CheckReport, Latency
from ptekit.runtime.session import Session
from ptekit.targets.base import Target
from ptekit.targets.flow import Setting
from ptekit.tensors import Tensors
from ptekit.verify.accuracy import Scoreboard
from ptekit.verify.compare import Meter, Trial, mismatch
from ptekit.verify.noise import draws_noise, scatter_faults, still_binary, still_graph, still_reference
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
    doubtful: Sequence[Setting] = ()
    """Sizes at which an assumption of the lowering is false."""

    @property
    def is_calibrated(self) -> bool:
        """Whether this export set ranges from the data."""
        return bool(self.lowered_graph) and self.precision.needs_calibration and not self.captured.precision


class Observations:
    """All three run the same calls in the same order, so that their states keep step."""

    def __init__(self, subject: Subject, dataset: Dataset | None, samples: int, progress: Progress) -> None:
        self.subject, self._evidence = subject, subject.target.evidence()
        self._names = subject.captured.signature.output_names
        classes = dataset.reader.classes if dataset else None
        self.on_probes, self.on_data, self.on_unseen = (Meter(len(self._names)) for _ in range(3))
        self.unseen_calls = dataset.unseen_calls if dataset and subject.is_calibrated else 0
        """How many of the first samples had no part in setting the ranges, if any had."""
        self.scores = Scoreboard(subject.captured, classes, self._evidence)
        self.simulated_scores = Scoreboard(subject.captured, classes, Evidence.SIMULATED)
        self.trials: list[Trial] = []
        """Eager against the file: on every probe, then on the first few samples."""
        self.simulated: list[Tensors] = []
        self.notes: list[str] = []
        self.inputs_run = 0
        self.latency: Latency | None = None
        self.is_random = draws_noise(graph := subject.captured.graph)
        self.reference_graph = still_reference(graph) if self.is_random else graph
        with ExitStack() as stack:
            session = self._set_up(stack)
            self._probe(samples, dataset is not None, progress)
            self.probe_count = self.inputs_run
            if dataset is not None:
                self._sample(dataset, samples, progress)
            if session and self._evidence is Evidence.RAN:
                self.latency = session.measure(subject.integer_io.encode(subject.captured.graph.example))
        if self.is_random:
            self._compare_scatter()

    def _set_up(self, stack: ExitStack) -> Session | None:
        subject, graph = self.subject, self.subject.lowered_graph
        reference = self.reference_graph.module if self.is_random else FlatModule(subject.captured.model)
        graph = still_graph(graph) if graph and self.is_random else graph
        self._eager = stack.enter_context(running(reference, copy_weights=True))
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
        session, self._run = self._open(still_binary(subject.binary) if self.is_random else subject.binary, stack)
        return session

    def _open(self, binary: Binary, stack: ExitStack) -> tuple[Session, Runner]:
        integer_io = self.subject.integer_io
        session = stack.enter_context(closing(Session(binary, self.subject.target, self.subject.method)))
        return session, lambda inputs: integer_io.decode(session.run(integer_io.encode(inputs)))

    def _compare_scatter(self) -> None:
        """With state, each draw would start from the last, and two right programs would drift apart."""
        captured = self.subject.captured
        self.notes.append("The model draws random numbers. The figures are those with its noise held still.")
        if self._evidence is not Evidence.RAN or captured.graph.state:
            return
        with ExitStack() as stack:
            eager = stack.enter_context(running(FlatModule(captured.model), copy_weights=True))
            _, run = self._open(self.subject.binary, stack)
            if failures := tuple(scatter_faults(eager, run, self.trials[0], self._names)):
                raise CheckError(failures[0], CheckReport(evidence=self._evidence, failures=failures))

    def _probe(self, samples: int, has_data: bool, progress: Progress) -> None:
        stands_for_data = self.subject.precision.is_quantized and not has_data
        fresh = min(samples, _FRESH_INPUTS_WITHOUT_DATA if stands_for_data else _FRESH_INPUTS)
        captured = self.subject.captured
        if self.is_random:  # So that the state of what stands for eager is protected from rejected inputs.
            captured = replace(captured, model=replace(captured.model, module=self.reference_graph.module))
        cases = probes(captured, self._eager, fresh, self.notes, self.subject.doubtful)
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
                for meter in (self.on_data, self.on_unseen) if index < self.unseen_calls else (self.on_data,):
                    meter.add(expected, actual)
                self.scores.add(sample, expected, actual)
            if simulate:
                self.simulated_scores.add(sample, expected, self.simulated[-1] if is_kept else simulate(sample.inputs))

    def _try_file(self, name: str, inputs: Tensors, expected: Tensors, *, keep: bool) -> Tensors:
        try:
            with explained("the graph does not run"):
                actual = self._run(inputs)
            fault = mismatch(name, expected, actual, self._names)
            fault = fault and "\n  ".join([fault, *self.subject.captured.suspicions()])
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
