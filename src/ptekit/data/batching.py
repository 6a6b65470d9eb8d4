"""Cut batches of any size into rows, and join rows into batches of the program's size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.errors import PtekitError
from ptekit.signature import Signature
from ptekit.tensors import Tensors, fresh_copies


@dataclass(frozen=True)
class Piece:
    """One call of the program, or one row of a call."""

    inputs: Tensors
    labels: tuple[Any, ...] | None = None
    is_row: bool = False


@dataclass(frozen=True)
class Sample:
    """One call of the program."""

    inputs: Tensors
    labels: tuple[Any, ...] | None = None
    """One for each row."""
    rows: int | None = None
    """How many rows are real, if the rest only fill up the batch."""


def split(inputs: Tensors, label: Any, signature: Signature) -> list[Piece]:
    specs = signature.inputs
    if inputs[0].ndim == len(specs[0].shape) + 1:  # A loader stacked samples that were batches already.
        labels = _per_row(label, len(inputs[0]))
        calls = zip(
            *(x if x.ndim > len(spec.shape) else [x] * len(inputs[0]) for x, spec in zip(inputs, specs, strict=True)),
            strict=False,
        )
        return [piece for i, call in enumerate(calls) for piece in split(call, labels and labels[i], signature)]
    is_unbatched = inputs[0].ndim == len(specs[0].shape) - 1
    inputs = tuple(x[None] if x.ndim == len(spec.shape) - 1 else x for x, spec in zip(inputs, specs, strict=True))
    rows = len(inputs[0]) if inputs[0].ndim else 1
    labels = _per_row([label] if is_unbatched and label is not None else label, rows)
    reason = signature.misfit(inputs)
    if reason is None:
        return [Piece(fresh_copies(inputs), labels)]
    batched = _batched(signature)
    has_rows = all(x.ndim and len(x) == rows for x, is_batched in zip(inputs, batched, strict=True) if is_batched)
    pieces = [
        Piece(
            fresh_copies(x[row : row + 1] if b else x for x, b in zip(inputs, batched, strict=True)),
            labels and labels[row : row + 1],
            is_row=True,
        )
        for row in range(rows if has_rows and any(batched) else 0)
    ]
    if not pieces or signature.misfit(_join(pieces[:1], signature).inputs):
        raise PtekitError(f"{reason}. Resize the data, or export with other shapes.")
    return pieces


def join_rows(pieces: Iterable[Piece], signature: Signature) -> Iterator[Sample]:
    waiting: list[Piece] = []
    for piece in pieces:
        if not piece.is_row:
            yield Sample(piece.inputs, piece.labels)
            continue
        if waiting and [x.shape for x in piece.inputs] != [x.shape for x in waiting[0].inputs]:
            yield _join(waiting, signature)
            waiting = []
        waiting.append(piece)
        if len(waiting) == _batch_size(signature):
            yield _join(waiting, signature)
            waiting = []
    if waiting:
        yield _join(waiting, signature)


def _batch_size(signature: Signature) -> int:
    return signature.inputs[0].sizes_at(0)[0]


def _batched(signature: Signature) -> list[bool]:
    """Take an input to have a batch axis if its first axis is the same as the first input's."""
    return [bool(spec.shape) and spec.shape[:1] == signature.inputs[0].shape[:1] for spec in signature.inputs]


def _join(rows: Sequence[Piece], signature: Signature) -> Sample:
    filled = [rows[index % len(rows)].inputs for index in range(_batch_size(signature))]
    columns = zip(zip(*filled, strict=True), _batched(signature), strict=True)
    inputs = tuple(torch.cat(column) if is_batched else column[0] for column, is_batched in columns)
    labels = tuple(row.labels[0] for row in rows if row.labels)
    return Sample(inputs, labels if len(labels) == len(rows) else None, len(rows))


def _per_row(label: Any, rows: int) -> tuple[Any, ...] | None:
    if label is None:
        return None
    is_sequence = isinstance(label, list | tuple) or getattr(label, "ndim", 0) > 0
    if is_sequence and len(label) == rows:
        return tuple(item.detach().cpu().clone() if isinstance(item, torch.Tensor) else item for item in label)
    return (label,)  # One label for the whole call.
