"""Golden cases: inputs and eager's outputs, saved beside a program so that it can be checked without the model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import safetensors.torch
from safetensors import safe_open
from torch import Tensor

from ptekit.errors import PtekitError, explained
from ptekit.report import CheckReport, OutputError
from ptekit.runtime.loaded import LoadedProgram
from ptekit.schema import Schema
from ptekit.tensors import fresh_copies
from ptekit.verify.compare import Meter, Trial, faults, mismatch
from ptekit.verify.gates import golden_gate

_MOST_BYTES = 32 << 20


class _Index(Schema):
    version: Literal[1] = 1
    program_sha256: str
    min_db: float
    cases: tuple[str, ...]
    inputs: int
    outputs: tuple[str, ...]


def pack_golden(pte: bytes, trials: Sequence[Trial], outputs: Sequence[str], min_db: float) -> bytes:
    """Keep the leading trials that fit, and at least one. A program with state needs them unbroken and in order."""
    tensors: dict[str, Tensor] = {}
    cases: list[str] = []
    size = 0
    for case, trial in enumerate(trials):
        parts = {"input": trial.inputs, "eager": trial.expected, "accepted": trial.actual}
        size += sum(x.nbytes for part in parts.values() for x in part)
        if cases and size > _MOST_BYTES:
            break
        cases.append(trial.name)
        tensors |= {f"{case}/{kind}/{i}": x for kind, part in parts.items() for i, x in enumerate(fresh_copies(part))}
    digest = hashlib.sha256(pte).hexdigest()
    index = _Index(
        program_sha256=digest, min_db=min_db, cases=tuple(cases), inputs=len(trials[0].inputs), outputs=tuple(outputs)
    )
    return safetensors.torch.save(tensors, {"ptekit": index.model_dump_json()})


def check_golden(program: LoadedProgram, path: Path, min_db: float | None) -> CheckReport:
    with (
        explained(f"cannot read the golden cases in {path}", "Export again, or pass --model."),
        safe_open(path, "pt") as file,
    ):
        index = _Index.from_json(file.metadata()["ptekit"], str(path))
        counts = {"input": index.inputs, "eager": len(index.outputs), "accepted": len(index.outputs)}
        cases = [
            [tuple(file.get_tensor(f"{case}/{kind}/{i}") for i in range(count)) for kind, count in counts.items()]
            for case in range(len(index.cases))
        ]
    if index.program_sha256 != hashlib.sha256(program.pte).hexdigest():
        raise PtekitError(
            f"{path} was saved with other bytes: the program is damaged, or comes from another export.\n"
            "  Copy both files again, or pass --model."
        )
    trials, meter, evidence = [], Meter(len(index.outputs)), program.target.evidence()
    for name, (inputs, eager, accepted) in zip(index.cases, cases, strict=True):
        actual = program.run(inputs)
        if fault := mismatch(name, eager, actual, index.outputs):
            return CheckReport(evidence=evidence, failures=(fault,))
        meter.add(eager, actual)
        trials.append(Trial(name, inputs, eager, actual, accepted if min_db is None else None))
    return CheckReport(
        evidence=evidence,
        inputs_run=len(trials),
        outputs=tuple(OutputError(name=n, sqnr_db=db) for n, db in zip(index.outputs, meter.sqnr_db(), strict=True)),
        failures=tuple(faults(trials, index.outputs, golden_gate(index.min_db if min_db is None else min_db))),
    )
