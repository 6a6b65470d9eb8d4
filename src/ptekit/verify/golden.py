"""Golden cases: inputs and eager's outputs, saved beside a program so that it can be checked without the model."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import safetensors.torch
from torch import Tensor

from ptekit.binary import FORWARD
from ptekit.capture import Captured
from ptekit.capture.flat import FlatModule
from ptekit.errors import PtekitError, explained
from ptekit.evidence import Evidence
from ptekit.graph import Graph
from ptekit.isolation import running
from ptekit.precision import Precision
from ptekit.report import CheckReport, OutputError
from ptekit.runtime.loaded import LoadedProgram
from ptekit.runtime.method import LoadedMethod
from ptekit.schema import Schema
from ptekit.tensors import Tensors, fresh_copies
from ptekit.verify.compare import Meter, Trial, are_close, faults, mismatch
from ptekit.verify.gates import TINY, Criteria, float_gate, golden_gate
from ptekit.verify.noise import still_binary
from ptekit.verify.rounding import with_rounding_loss
from ptekit.verify.subject import Subject

_MOST_BYTES = 32 << 20
_MOST_BYTES_PENDING = 512 << 20  # These cases are the file's only check.
_INDEX = "ptekit"
_MOST_REPEATED, _SAME_DB = 5, 90
_RELATED_DB = 3.0


class Index(Schema):
    version: Literal[1] = 1
    program_sha256: str
    min_db: float
    cases: tuple[str, ...]
    inputs: int
    outputs: tuple[str, ...]
    pending: Precision | None = None
    """The float gate that the file has yet to pass. The accepted outputs are then that gate's yardstick."""
    is_random: bool = False
    """Whether the cases were run with the program's noise held still."""
    turns: tuple[int, ...] = ()
    """Each case's place among those of all methods, where they depend on one another."""


Golden = Mapping[str, tuple[Index, Sequence[Trial]]]
"""By method. In each trial, `tolerated` is what the file gave at export."""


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
    tensors: dict[str, Tensor] = {}
    indexes, digest = {}, hashlib.sha256(seen[0].subject.binary.pte).hexdigest()
    for own in seen:
        subject = own.subject
        prefix = _prefix(subject.method)
        is_pending = subject.target.evidence() is Evidence.NOT_RUN and not subject.precision.is_quantized
        room = _MOST_BYTES_PENDING if is_pending else _MOST_BYTES
        trials = own.trials if own.turns else _leading(own.trials, room // len(seen))
        if is_pending:
            measured = with_rounding_loss(trials, own.reference_graph)
            trials = [replace(trial, actual=trial.tolerated or trial.expected) for trial in measured]
        for case, trial in enumerate(trials):
            for kind, part in {"input": trial.inputs, "eager": trial.expected, "accepted": trial.actual}.items():
                tensors |= {_key(prefix, case, kind, i): x for i, x in enumerate(fresh_copies(part))}
        indexes[prefix + _INDEX] = Index(
            program_sha256=digest,
            min_db=criteria.golden_db(subject.precision),
            cases=tuple(trial.name for trial in trials),
            inputs=len(trials[0].inputs),
            outputs=tuple(subject.captured.signature.output_names),
            pending=subject.precision if is_pending else None,
            is_random=own.is_random,
            turns=own.turns,
        ).model_dump_json()
    return safetensors.torch.save(tensors, indexes)


def _prefix(method: str) -> str:
    return "" if method == FORWARD else f"{method}/"


def _key(prefix: str, case: int, kind: str, position: int) -> str:
    return f"{prefix}{case}/{kind}/{position}"


def _stored(read: Callable[[str], Tensor], prefix: str, case: int, counts: Mapping[str, int]) -> list[Tensors]:
    """Give one case's tensors of each kind."""
    return [tuple(read(_key(prefix, case, kind, i)) for i in range(count)) for kind, count in counts.items()]


def eager_still_gives(golden: bytes, methods: Mapping[str, Captured]) -> bool:
    """Tell whether the model does as it did in these cases. Its Python may change in ways that no graph shows."""
    if any(own.model.language for own in methods.values()):  # Its code is that of transformers, which the key covers.
        return True
    if len(methods) > 1 and any(own.graph.state or own.lost_state for own in methods.values()):
        return False  # Its cases depend on one another.
    tensors = safetensors.torch.load(golden)
    for method, captured in methods.items():
        prefix = _prefix(method)
        counts = {"input": len(captured.graph.example), "eager": len(captured.signature.output_names)}
        with running(FlatModule(captured.model), copy_weights=True) as eager:
            for case in (n for n in range(_MOST_REPEATED) if _key(prefix, n, "eager", 0) in tensors):
                inputs, expected = _stored(tensors.__getitem__, prefix, case, counts)
                try:
                    if not are_close(expected, eager(inputs), _SAME_DB):
                        return False
                except Exception:
                    return False
    return True


def _leading(trials: Sequence[Trial], most_bytes: int) -> Sequence[Trial]:
    """Keep the trials that fit, and at least one. A program with state needs them unbroken and in order."""
    size = 0
    for case, trial in enumerate(trials):
        size += sum(x.nbytes for x in (*trial.inputs, *trial.expected, *trial.actual))
        if case and size > most_bytes:
            return trials[:case]
    return trials


def read_golden(content: bytes, pte: bytes, origin: str) -> Golden:
    with explained(f"cannot read the golden cases in {origin}", "Export again, or pass --model."):
        tensors = safetensors.torch.load(content)
        # The library gives the header's own entries only for a path.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        prefixes = sorted(key.removesuffix(_INDEX) for key in header if key.endswith(_INDEX)) or [""]
        saved = {
            x.rstrip("/") or FORWARD: _read(tensors, x, Index.from_json(header[x + _INDEX], origin)) for x in prefixes
        }
    digest = hashlib.sha256(pte).hexdigest()
    if any(index.program_sha256 != digest for index, _ in saved.values()):
        raise PtekitError(
            f"{origin} was saved with other bytes: the program is damaged, or comes from another export.\n"
            "  Copy both files again, or pass --model."
        )
    return saved


def check_golden(program: LoadedProgram, saved: Golden, min_db: float | None) -> CheckReport:
    methods = {name: _method(program, name, index) for name, (index, _) in saved.items()}
    results: dict[str, list[Tensors]] = {name: [] for name in saved}
    calls = ((turn, name) for name, (index, cases) in saved.items() for turn in index.turns or range(len(cases)))
    for _, name in sorted(calls):
        results[name].append(methods[name].run(saved[name][1][len(results[name])].inputs))
    evidence = next(iter(methods.values())).target.evidence()
    return CheckReport.joined(
        {name: judge_golden(*own, results[name], evidence, min_db) for name, own in saved.items()}
    )


def _method(program: LoadedProgram, name: str, index: Index) -> LoadedMethod:
    method = program.method(name)
    return LoadedMethod(still_binary(method.binary), name, method.target, "the program") if index.is_random else method


def _read(tensors: Mapping[str, Tensor], prefix: str, index: Index) -> tuple[Index, list[Trial]]:
    counts = {"input": index.inputs, "eager": len(index.outputs), "accepted": len(index.outputs)}
    cases = []
    for case, name in enumerate(index.cases):
        inputs, eager, accepted = _stored(tensors.__getitem__, prefix, case, counts)
        cases.append(Trial(name, inputs, eager, (), accepted))
    return index, cases


def judge_golden(
    index: Index, cases: Sequence[Trial], results: Sequence[Tensors], evidence: Evidence, min_db: float | None
) -> CheckReport:
    trials, meter = [], Meter(len(index.outputs))
    for case, actual in zip(cases, results, strict=True):
        if fault := mismatch(case.name, case.expected, actual, index.outputs):
            return CheckReport(evidence=evidence, failures=(fault,))
        meter.add(case.expected, actual)
        trials.append(
            replace(case, actual=actual, tolerated=case.tolerated if min_db is None or index.pending else None)
        )
    least = index.min_db if min_db is None else min_db
    gate = float_gate(index.pending, Criteria(min_sqnr=least)) if index.pending else golden_gate(least)
    return CheckReport(
        evidence=evidence,
        inputs_run=len(trials),
        outputs=tuple(OutputError(name=n, sqnr_db=db) for n, db in zip(index.outputs, meter.sqnr_db(), strict=True)),
        failures=tuple(faults(trials, index.outputs, gate) or _unrelated(index, cases, results)),
    )


def _unrelated(index: Index, cases: Sequence[Trial], results: Sequence[Tensors]) -> Iterator[str]:
    """On inputs outside its ranges a quantized file strays so far from eager that zeros would do no worse."""
    meter, accepted = Meter(len(index.outputs)), [case.tolerated or case.expected for case in cases]
    for pair in zip(accepted, results, strict=True):
        meter.add(*pair)
    for name, db, own in zip(index.outputs, meter.sqnr_db(), zip(*accepted, strict=True), strict=False):
        if db < min(_RELATED_DB, index.min_db) and any((x.abs() > TINY).any() for x in own if x.is_floating_point()):
            yield f"{name} reaches {db:.1f} dB against what the file gave at export, and needs {_RELATED_DB:.1f}"
