"""Run the eager model, the simulated graph and the file side by side, and keep what the verdict needs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice

from ptekit.capture import Captured
from ptekit.capture.flat import FlatModule
from ptekit.capture.graph import Graph
from ptekit.data import Dataset
from ptekit.errors import CheckError, explained
from ptekit.isolation import borrowed
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.report import CheckReport, Evidence, Latency
from ptekit.runtime.session import Session
from ptekit.targets.base import Target
from ptekit.tensors import Tensors, fresh_copies
from ptekit.verify.accuracy import Scoreboard
from ptekit.verify.compare import Meter, Trial, mismatch
from ptekit.verify.probes import probes
from ptekit.worker import WorkerError

Runner = Callable[[Tensors], Tensors]

_FRESH_INPUTS = 3
_FRESH_INPUTS_WITHOUT_DATA = 12  # They stand in for data in the SQNR of a quantized program.
_SAMPLES_KEPT = 8


@dataclass(frozen=True)
class Subject:
    """A program, and what it was made from."""

    pte: bytes
    target: Target
    precision: Precision
    captured: Captured
    lowered_graph: Graph | None
    """What went into the compiler, if known. For a quantized program this is the simulation."""


@dataclass
class Observations:
    on_probes: Meter
    on_data: Meter
    scores: Scoreboard
    simulated_scores: Scoreboard
    inputs: list[Tensors] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    """Eager against the file: on every probe, then on the first few samples."""
    simulated: list[Tensors] = field(default_factory=list)
    probe_count: int = 0
    inputs_run: int = 0
    latency: Latency | None = None
    notes: list[str] = field(default_factory=list)


def observe(subject: Subject, dataset: Dataset | None, samples: int, progress: Progress) -> Observations:
    captured, evidence = subject.captured, subject.target.evidence()
    count, classes = len(captured.signature.output_names), dataset.reader.classes if dataset else None
    boards = (Scoreboard(captured, classes, kind) for kind in (evidence, Evidence.SIMULATED))
    seen = Observations(Meter(count), Meter(count), *boards)
    is_quantized = subject.precision.is_quantized
    with ExitStack() as stack:
        stack.enter_context(borrowed(captured.model.module))
        eager = _in_pytorch(FlatModule(captured.model))
        graph = subject.lowered_graph
        simulate = _in_pytorch(stack.enter_context(borrowed(graph.module))) if graph and is_quantized else None
        if evidence is Evidence.SIMULATED:
            assert graph is not None
            run = _in_pytorch(stack.enter_context(borrowed(graph.fork().module)))
        else:
            session = stack.enter_context(closing(Session(subject.pte, subject.target)))
            run = session.run

        def try_file(name: str, inputs: Tensors, expected: Tensors, *, keep: bool) -> Tensors:
            actual = _run_file(subject, run, name, inputs, expected)
            seen.inputs_run += 1
            if keep:
                seen.inputs.append(inputs)
                seen.trials.append(Trial(name, expected, actual))
                seen.simulated += [simulate(inputs)] if simulate else []
            return actual

        fresh = min(samples, _FRESH_INPUTS_WITHOUT_DATA if is_quantized and dataset is None else _FRESH_INPUTS)
        for name, inputs, expected in progress.count(probes(captured, eager, fresh, seen.notes), "input"):
            seen.on_probes.add(expected, try_file(name, inputs, expected, keep=True))
        seen.probe_count = seen.inputs_run
        # Where the file can run only a few samples, simulation covers the rest.
        simulates_all = (
            simulate is not None
            and dataset is not None
            and len(dataset.sources) > samples
            and evidence is not Evidence.RAN
        )
        for index, sample in enumerate(
            progress.count(islice(dataset or (), None if simulates_all else samples), "sample")
        ):
            with explained("the model does not run on a sample of the data"):
                expected = eager(sample.inputs)
            is_kept = index < min(samples, _SAMPLES_KEPT)
            if index < samples:
                actual = try_file("a sample of the data", sample.inputs, expected, keep=is_kept)
                seen.on_data.add(expected, actual)
                seen.scores.add(sample, expected, actual)
            if simulate and simulates_all:
                seen.simulated_scores.add(sample, expected, seen.simulated[-1] if is_kept else simulate(sample.inputs))
        if evidence is Evidence.RAN:
            seen.latency = session.measure(captured.graph.example)
    return seen


def _in_pytorch(module: Callable[..., Tensors]) -> Runner:
    """Copy both ways: a model may write into its inputs, or return its own state."""
    return lambda inputs: fresh_copies(module(*fresh_copies(inputs)))


def _run_file(subject: Subject, run: Runner, name: str, inputs: Tensors, expected: Tensors) -> Tensors:
    try:
        actual = run(inputs)
        fault = mismatch(name, expected, actual, subject.captured.signature.output_names)
    except WorkerError as error:
        fault = f"on {name}, {error}"
    if fault:
        raise CheckError(fault, CheckReport(evidence=subject.target.evidence(), failures=(fault,)))
    return actual
