"""Run the eager model, the simulated graph and the file side by side, and keep what the verdict needs."""

from __future__ import annotations

from contextlib import ExitStack, closing
from itertools import islice

from ptekit.binary import Binary
from ptekit.capture.flat import FlatModule
from ptekit.data import Dataset
from ptekit.errors import CheckError, PtekitError, explained
from ptekit.evidence import Evidence
from ptekit.isolation import Runner, running
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.report import CheckReport, Latency
from ptekit.runtime.session import Session
from ptekit.tensors import Tensors
from ptekit.verify.accuracy import Scoreboard
from ptekit.verify.compare import Meter, Trial, mismatch
from ptekit.verify.noise import scatter_faults, still_binary
from ptekit.verify.references import Case, References
from ptekit.verify.rehearsal import Rehearsal
from ptekit.verify.subject import Subject

_SAMPLES_KEPT = 8


class Observations:
    """All three run the same calls in the same order, so that their states keep step."""

    def __init__(
        self,
        subject: Subject,
        dataset: Dataset | None,
        samples: int,
        progress: Progress,
        rehearsal: Rehearsal | None = None,
    ) -> None:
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
        self.simulated: list[tuple[Trial, Tensors]] = []
        """Those that were simulated too."""
        self.notes = list(rehearsal.notes if rehearsal else ())
        self.inputs_run = 0
        self.latency: Latency | None = None
        with ExitStack() as stack:
            references, session = References(subject, stack), None
            self.is_random, self.reference_graph = references.is_random, references.graph
            self._run: Runner
            if subject.lowered_graph and self._evidence.is_of_the_graph:
                self._run = references.lowered_graph
            else:
                session, self._run = self._open(
                    still_binary(subject.binary) if self.is_random else subject.binary, stack
                )
            afresh = map(references.simulate, references.probes(samples, dataset is not None, self.notes))
            cases = rehearsal.cases if rehearsal else afresh
            for case in progress.count(cases, "input"):
                self.on_probes.add(case.expected, self._try_file(case, keep=True))
            self.probe_count = self.inputs_run
            if dataset is not None:
                self._sample(references, dataset, samples, progress)
            if session and self._evidence is Evidence.RAN:
                self.latency = session.measure(subject.integer_io.encode(subject.captured.graph.example))
        if self.is_random:
            self._compare_scatter()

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

    def _sample(self, references: References, dataset: Dataset, samples: int, progress: Progress) -> None:
        # Where an emulator can run only a few samples, simulation covers all of them.
        is_too_slow = self._evidence is not Evidence.RAN and len(dataset.sources) > samples
        can_tell = self.scores.has_metric and not dataset.is_random and not self.subject.captured.precision
        simulates_all = is_too_slow and can_tell and references.has_simulation
        for index, sample in enumerate(progress.count(islice(dataset, None if simulates_all else samples), "sample")):
            with explained("the model does not run on a sample of the data"):
                call = "a sample of the data", sample.inputs, references.eager(sample.inputs)
            is_kept = index < min(samples, _SAMPLES_KEPT)
            case = references.simulate(Case(*call, wants_simulation=is_kept or simulates_all))
            if index < samples:
                actual = self._try_file(case, keep=is_kept)
                for meter in (self.on_data, self.on_unseen) if index < self.unseen_calls else (self.on_data,):
                    meter.add(case.expected, actual)
                self.scores.add(sample, case.expected, actual)
            if simulates_all and case.simulated is not None:
                self.simulated_scores.add(sample, case.expected, case.simulated)

    def _causes_of_other_shapes(self) -> list[str]:
        captured = self.subject.captured
        if not captured.has_varying_rows or self.subject.precision is Precision.FP32:
            return captured.suspicions()
        return [
            "Values decide an output's size, and rounding can move one across a threshold. "
            "Return all rows with their scores and filter them outside the model, or use -p fp32."
        ]

    def _try_file(self, case: Case, *, keep: bool) -> Tensors:
        try:
            with explained("the graph does not run"):
                actual = self._run(case.inputs)
            fault = mismatch(case.name, case.expected, actual, self._names)
            fault = fault and "\n  ".join([fault, *self._causes_of_other_shapes()])
        except PtekitError as error:
            fault = f"On {case.name}, {error}"
        if fault:
            raise CheckError(fault, CheckReport(evidence=self._evidence, failures=(fault,)))
        self.inputs_run += 1
        if keep:
            self.trials.append(trial := Trial(case.name, case.inputs, case.expected, actual))
            self.simulated += [] if case.simulated is None else [(trial, case.simulated)]
        return actual
