"""Golden cases: inputs and eager's outputs, saved beside a program so that it can be checked without the model."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Literal

import safetensors.torch
from torch import Tensor

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError, explained
from ptekit.precision import Precision
from ptekit.schema import Schema
from ptekit.tensors import fresh_copies
from ptekit.verify.compare import Trial

_INDEX = "ptekit"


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
    repeat_db: tuple[float, ...] = ()
    """What each output must reach against the accepted one, where its distance from eager is too large a yardstick."""


Golden = Mapping[str, tuple[Index, Sequence[Trial]]]
"""By method. In each trial, `tolerated` is what the file gave at export."""


def write_golden(golden: Golden) -> bytes:
    tensors: dict[str, Tensor] = {}
    for method, (_, trials) in golden.items():
        for case, trial in enumerate(trials):
            for kind, part in {"input": trial.inputs, "eager": trial.expected, "accepted": trial.tolerated}.items():
                tensors |= {_key(_prefix(method), case, kind, i): x for i, x in enumerate(fresh_copies(part or ()))}
    indexes = {_prefix(method) + _INDEX: index.model_dump_json() for method, (index, _) in golden.items()}
    return safetensors.torch.save(tensors, indexes)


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


def _read(tensors: Mapping[str, Tensor], prefix: str, index: Index) -> tuple[Index, list[Trial]]:
    counts = {"input": index.inputs, "eager": len(index.outputs), "accepted": len(index.outputs)}
    cases = []
    for case, name in enumerate(index.cases):
        inputs, eager, accepted = (
            tuple(tensors[_key(prefix, case, kind, i)] for i in range(count)) for kind, count in counts.items()
        )
        cases.append(Trial(name, inputs, eager, (), accepted))
    return index, cases


def _prefix(method: str) -> str:
    return "" if method == FORWARD else f"{method}/"


def _key(prefix: str, case: int, kind: str, position: int) -> str:
    return f"{prefix}{case}/{kind}/{position}"
