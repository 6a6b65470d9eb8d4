"""The check of a program that writes text. Its calls depend on one another, so they are judged as a sequence."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import torch
from torch import Tensor

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError, explained
from ptekit.evidence import Evidence
from ptekit.graph import Graph
from ptekit.isolation import borrowed
from ptekit.language.decoding import Engine, FileEngine, continuation, opening
from ptekit.language.eager import EagerEngine, Passage
from ptekit.language.spec import ENCODE
from ptekit.language.text import text_of
from ptekit.language.whole import whole_graph, whole_inputs
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.quantize.corpus import Corpus, Purpose
from ptekit.quantize.simulation import simulator
from ptekit.report import Accuracy, CheckReport, OutputError
from ptekit.runtime.session import Session
from ptekit.targets.base import Target
from ptekit.tensors import Tensors
from ptekit.verify.compare import Meter, Trial, faults, mismatch
from ptekit.verify.gates import Criteria, float_gate, simulation_gate
from ptekit.verify.judge import advice, against_the_nearer
from ptekit.verify.recording import Record
from ptekit.verify.script import Scene, scenes
from ptekit.verify.subject import Subject
from ptekit.verify.text_metrics import Perplexity, WordErrors
from ptekit.verify.verdict import Verdict

_OUTPUTS = ("logits",)
_MOST_RECORDINGS = 32


class WritingCheck:
    """Serves all attempts of an export, since what the eager model gives is the same for each."""

    def __init__(self, corpus: Corpus, criteria: Criteria, target: Target, progress: Progress) -> None:
        self._corpus, self._criteria, self._target, self._progress = corpus, criteria, target, progress
        self._model = corpus.model
        self._simulated: tuple[Mapping[str, Graph], list[Tensor]] | None = None

    def rehearse(self, graphs: Mapping[str, Graph], precision: Precision) -> None:
        """Do all that needs no file."""
        self._expected  # noqa: B018
        if precision.is_quantized:
            self._simulation(graphs, precision)
            self._transcripts if self._hears else self._passages  # noqa: B018

    def __call__(self, subjects: Sequence[Subject]) -> Verdict:
        by_name, evidence = {x.method: x for x in subjects}, self._target.evidence()
        precision, notes = subjects[0].precision, list(self._corpus.dataset.notes if self._corpus.dataset else ())
        with closing(Session(subjects[0].binary, self._target, *by_name)) as session:
            calls: list[tuple[str, Trial]] = []
            try:
                self._play(session, calls)
            except _WrongCallError as error:
                return Verdict(CheckReport(evidence=evidence, failures=(str(error),)), blames_back_end=True)
            judged = [trial for name, trial in calls if name == FORWARD]
            graphs = {x.method: x.lowered_graph for x in subjects if x.lowered_graph}
            simulated = self._simulation(graphs, precision) if graphs and precision.is_quantized else None
            wrong = tuple(self._back_end_failures(judged, simulated, precision, is_new=bool(graphs)))
            is_measured = precision.is_quantized and not wrong and not self._corpus.is_noise
            accuracy = [self._accuracy(FileEngine(self._model.spec, session.run), evidence)] if is_measured else []
            latency = session.measure(judged[-1].inputs) if evidence is Evidence.RAN else None
        sqnr = _sqnr([x.expected[0] for x in judged], judged)
        agreement = _sqnr(simulated, judged) if simulated else None
        failures = (*self._accuracy_failures(accuracy, sqnr, precision, notes), *wrong)
        report = CheckReport(
            evidence=evidence,
            inputs_run=len(calls),
            outputs=(OutputError(name=_OUTPUTS[0], sqnr_db=sqnr, simulation_db=agreement),),
            accuracy=tuple(accuracy),
            latency=latency,
            notes=tuple(notes),
            failures=failures,
        )
        return Verdict(report, Record.in_turns(by_name, calls), bool(wrong))

    @cached_property
    def _scenes(self) -> list[Scene]:
        return scenes(self._corpus)

    @cached_property
    def _expected(self) -> list[Tensor]:
        with borrowed(self._model.module), explained("the model does not run on made-up text"):
            return _by_call([self._model.scores(scene.passage, scene.rows) for scene in self._scenes])

    def _simulation(self, graphs: Mapping[str, Graph], precision: Precision) -> list[Tensor]:
        if not self._simulated or any(graphs[name] is not graph for name, graph in self._simulated[0].items()):
            whole = whole_graph({name: simulator(graph, precision, self._target) for name, graph in graphs.items()})
            self._simulated = graphs, _by_call([whole(*whole_inputs(x.passage, x.rows))[0][0] for x in self._scenes])
        return self._simulated[1]

    def _play(self, session: Session, calls: list[tuple[str, Trial]]) -> None:
        expected = iter(self._expected)

        def run(name: str, inputs: Tensors, method: str) -> Tensors:
            try:
                actual = session.run(inputs, method)
            except PtekitError as error:
                raise _WrongCallError(f"On {name}, {error}") from error
            if method == ENCODE:
                with borrowed(self._model.module):
                    wanted = self._model.module.get_encoder()(*inputs)[0]
            else:
                wanted = next(expected)
            if fault := mismatch(name, (wanted,), actual, _OUTPUTS):
                raise _WrongCallError(fault)
            calls.append((method, Trial(name, inputs, (wanted,), actual)))
            return actual

        for number, scene in enumerate(self._scenes):
            engine, which = FileEngine(self._model.spec, session.run), " of a second prompt" * number
            if scene.passage.source is not None:
                run(f"the source{which}", (scene.passage.source,), ENCODE)
            for name, tokens, position in self._progress.count(scene.calls(), "call"):
                engine.run = partial(run, name + which)
                engine.step(tokens, position)

    def _back_end_failures(
        self, trials: Sequence[Trial], simulated: Sequence[Tensor] | None, precision: Precision, *, is_new: bool
    ) -> Iterator[str]:
        trials = [replace(x, expected=_centred(*x.expected), actual=_centred(*x.actual)) for x in trials]
        if simulated:
            pairs = (against_the_nearer(trial, _centred(x)) for trial, x in zip(trials, simulated, strict=True))
            if found := faults(list(pairs), _OUTPUTS, simulation_gate(self._target)):
                yield f"Against the simulated quantized graph, {found[0]}.\n  That is beyond rounding. Use -p fp32."
        elif not precision.is_quantized and faults(trials, _OUTPUTS, gate := float_gate(precision, self._criteria)):
            with borrowed(self._model.module, copy_weights=True) as module:  # What eager itself loses to rounding.
                module.double()
                wide = _by_call([self._model.scores(_in_float64(x.passage), x.rows).float() for x in self._scenes])
            measured = [replace(trial, tolerated=_centred(x)) for trial, x in zip(trials, wide, strict=True)]
            if found := faults(measured, _OUTPUTS, gate):
                fix = "Export it as one pass with --shape" if is_new else "See that it is the same model"
                yield f"Against the eager model, {found[0]}.\n  {fix}, or accept the error with --min-sqnr."

    @property
    def _hears(self) -> bool:
        return self._corpus.is_speech and self._corpus.dataset is not None

    @cached_property
    def _passages(self) -> list[tuple[Passage, Tensor]]:
        tokens = 0 if self._corpus.is_noise else self._criteria.samples_on(self._target)
        passages = self._corpus.passages(Purpose.CHECK, tokens) if tokens else []
        with borrowed(self._model.module):
            return [(passage, self._model.scores(passage, passage.rows)) for passage in passages]

    @cached_property
    def _transcripts(self) -> list[tuple[Tensor, str | None, str]]:
        samples = islice(self._corpus.samples(Purpose.CHECK), self._criteria.samples or _MOST_RECORDINGS)
        with borrowed(self._model.module):
            eager = EagerEngine(self._model)
            return [(x.inputs[0], x.labels[0] if x.labels else None, _heard(eager, x.inputs[0])) for x in samples]

    def _accuracy(self, engine: Engine, evidence: Evidence) -> Accuracy:
        if self._hears:
            errors = WordErrors()
            for source, transcript, before in self._progress.count(self._transcripts, "recording"):
                errors.add(transcript, before, _heard(engine, source))
            return errors.result(evidence, self._criteria.points)
        perplexity = Perplexity()
        for passage, expected in self._progress.count(self._passages, "passage"):
            if passage.source is not None:
                engine.encode(passage.source)
            calls = Scene(passage, tuple(range(passage.scored_from, len(passage.tokens)))).calls()
            perplexity.add(passage, expected, torch.cat([engine.step(tokens, at) for _, tokens, at in calls]))
        return perplexity.result(evidence, self._criteria.percent)

    def _accuracy_failures(
        self, measured: Sequence[Accuracy], sqnr: float, precision: Precision, notes: list[str]
    ) -> Iterator[str]:
        least = self._criteria.min_sqnr
        if precision.is_quantized and self._corpus.is_noise:
            notes.append("The data was made up, so accuracy was not judged. Use real data before you ship this.")
        if precision.is_quantized and least is not None and sqnr < least:
            yield f"Against the eager model, the logits reach {sqnr:.1f} dB, and need {least:g}.\n  Lower --min-sqnr."
        for own in measured:
            if self._corpus.dataset is None:
                notes.append("With no --data, the loss was estimated on text that the float model wrote itself.")
            elif not self._corpus.is_split:
                notes.append("So little data both steered the export and judged it. New data may lose more.")
            if own.drop_interval[0] > own.max_drop:
                fix = advice(self._target.generates_in, precision, f"--max-drop {math.ceil(own.drop)}")
                yield f"{precision} {own.loss_text()}.\n  {fix}"
            elif own.drop > own.max_drop:
                notes.append("The loss is over the budget, but within sampling noise. More data would settle it.")


class _WrongCallError(Exception):
    pass


def _heard(engine: Engine, source: Tensor) -> str:
    return text_of(engine.spec, list(continuation(engine, opening(engine, source))))


def _by_call(scores: Sequence[Tensor]) -> list[Tensor]:
    return [row[None, None] for own in scores for row in own]


def _centred(scores: Tensor) -> Tensors:
    """An offset changes no probability, and a large one would hide every error."""
    return (scores - scores.mean(-1, keepdim=True),)


def _in_float64(passage: Passage) -> Passage:
    source = passage.source
    return replace(passage, source=source.double()) if source is not None and source.is_floating_point() else passage


def _sqnr(references: Sequence[Tensor], trials: Sequence[Trial]) -> float:
    meter = Meter(1)
    for reference, trial in zip(references, trials, strict=True):
        meter.add(_centred(reference), _centred(*trial.actual))
    return meter.sqnr_db()[0]
