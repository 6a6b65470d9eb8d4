"""Judge what a file gives for its golden cases. It imports none of the tracer, which takes seconds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ptekit.evidence import Evidence
from ptekit.report import CheckReport, OutputError
from ptekit.runtime.loaded import LoadedProgram
from ptekit.runtime.method import LoadedMethod
from ptekit.tensors import Tensors
from ptekit.verify.compare import Meter, Trial, faults, mismatch
from ptekit.verify.gates import TINY, Criteria, float_gate, golden_gate
from ptekit.verify.golden import Golden, Index

_RELATED_DB = 3.0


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
    if not index.is_random:
        return method
    from ptekit.verify.noise import still_binary

    return LoadedMethod(still_binary(method.binary), name, method.target, "the program")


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
        failures=tuple(faults(trials, index.outputs, gate) or _unrelated(index, cases, results, least)),
    )


def _unrelated(index: Index, cases: Sequence[Trial], results: Sequence[Tensors], enough_db: float) -> Iterator[str]:
    """On inputs outside its ranges a quantized file strays so far from eager that zeros would do no worse."""
    meter, accepted = Meter(len(index.outputs)), [case.tolerated or case.expected for case in cases]
    for pair in zip(accepted, results, strict=True):
        meter.add(*pair)
    floors = (max(db, _RELATED_DB) for db in index.repeat_db or [_RELATED_DB] * len(index.outputs))
    for name, db, floor, own in zip(index.outputs, meter.sqnr_db(), floors, zip(*accepted, strict=True), strict=False):
        needed = min(floor, enough_db)
        if db < needed and any((x.abs() > TINY).any() for x in own if x.is_floating_point()):
            yield f"{name} reaches {db:.1f} dB against what the file gave at export, and needs {needed:.1f}"
