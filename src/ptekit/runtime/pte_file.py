"""Read the little that we need from a .pte or a .ptd before any runtime touches it.

The layouts are ExecuTorch's program.fbs and flat_tensor.fbs. Its own readers take seconds to import.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flatbuffers.table import Table

from ptekit.errors import PtekitError


class _Field:
    """The numbers of the fields that are read."""

    PLANS, INLINE_DATA, SEGMENTS = 1, 3, 4  # Program
    NAME, INPUTS, OPERATORS, DELEGATES, ARENAS = 0, 3, 6, 7, 8  # ExecutionPlan
    BACKEND, REFERENCE, SPECS = 0, 1, 2  # BackendDelegate
    WEIGHT_SEGMENTS, NAMED_DATA = 1, 2  # FlatTensor
    FIRST, SECOND = 0, 1  # The small tables: key and value, location and index, offset and size.


@dataclass(frozen=True)
class Delegate:
    backend: str
    data: memoryview
    specs: dict[str, bytes]


@dataclass(frozen=True)
class MethodEntry:
    name: str
    inputs: int
    delegates: tuple[Delegate, ...]
    has_shared_state: bool
    """ExecuTorch plans that in an arena of its own, after an unused one and that of the activations."""


def read_methods(pte: bytes, origin: str) -> list[MethodEntry]:
    if pte[4:8] != b"ET12":
        raise PtekitError(f"{origin} is not an ExecuTorch program. Pass a .pte file.")
    with reading(origin):
        start = 0
        if pte[8:12] == b"eh00":
            header_size, program_size, start, segments_size = struct.unpack_from("<IQQQ", pte, 12)
            _require_size(pte, max(program_size, start + (segments_size if header_size >= 32 else 0)), origin)
        root = _root(pte)
        inline = [_bytes(table, _Field.FIRST) for table in _tables(root, _Field.INLINE_DATA)]
        stores = inline, _segments(root, _Field.SEGMENTS, start)
        return [
            MethodEntry(
                _text(plan, _Field.NAME),
                _length(plan, _Field.INPUTS),
                tuple(_delegate(table, stores) for table in _tables(plan, _Field.DELEGATES)),
                _length(plan, _Field.ARENAS) > 2,
            )
            for plan in _tables(root, _Field.PLANS)
        ]


def with_operator_renamed(pte: bytes, old: str, new: str) -> bytes:
    """Give a copy that calls another kernel, whose name must be no longer."""
    copy = bytearray(pte)
    for plan in _tables(_root(pte), _Field.PLANS):
        for operator in _tables(plan, _Field.OPERATORS):
            if _text(operator, _Field.FIRST) == old:
                start = operator.Vector(_offset(operator, _Field.FIRST))
                struct.pack_into(f"<I{len(old)}s", copy, start - 4, len(new), new.encode())
    return bytes(copy)


def read_weights(ptd: bytes, origin: str) -> dict[str, memoryview]:
    if ptd[4:12] != b"FT01FH01":
        raise PtekitError(f"{origin} is not an ExecuTorch weights file. Copy the program's own .ptd there.")
    with reading(origin):
        start, size = struct.unpack_from("<QQ", ptd, 32)
        _require_size(ptd, start + size, origin)
        root = _root(ptd)
        segments = _segments(root, _Field.WEIGHT_SEGMENTS, start)
        entries = _tables(root, _Field.NAMED_DATA)
        return {_text(entry, _Field.FIRST): segments[_number(entry, _Field.SECOND, "<I")] for entry in entries}


@contextmanager
def reading(origin: str) -> Iterator[None]:
    try:
        yield
    except (struct.error, TypeError, ValueError, IndexError) as error:
        raise PtekitError(f"{origin} is damaged. Copy or export it again.") from error


def _require_size(content: bytes, size: int, origin: str) -> None:
    if len(content) < size:
        raise PtekitError(f"{origin} is cut short. Copy or export it again.")


def _delegate(table: Table, stores: tuple[list[memoryview], list[memoryview]]) -> Delegate:
    reference = Table(table.Bytes, table.Indirect(table.Pos + _offset(table, _Field.REFERENCE)))
    data = stores[_number(reference, _Field.FIRST, "<B")][_number(reference, _Field.SECOND, "<I")]
    specs = {_text(spec, _Field.FIRST): bytes(_bytes(spec, _Field.SECOND)) for spec in _tables(table, _Field.SPECS)}
    return Delegate(_text(table, _Field.BACKEND), data, specs)


def _segments(root: Table, field: int, start: int) -> list[memoryview]:
    spans = ((_number(x, _Field.FIRST, "<Q"), _number(x, _Field.SECOND, "<Q")) for x in _tables(root, field))
    return [memoryview(root.Bytes)[start + offset : start + offset + size] for offset, size in spans]


def _root(content: bytes) -> Table:
    return Table(content, struct.unpack_from("<I", content)[0])


def _offset(table: Table, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _number(table: Table, field: int, layout: str) -> Any:
    return struct.unpack_from(layout, table.Bytes, table.Pos + offset)[0] if (offset := _offset(table, field)) else 0


def _length(table: Table, field: int) -> int:
    return int(table.VectorLen(offset)) if (offset := _offset(table, field)) else 0


def _bytes(table: Table, field: int) -> memoryview:
    start = table.Vector(offset) if (offset := _offset(table, field)) else 0
    return memoryview(table.Bytes)[start : start + _length(table, field)]


def _text(table: Table, field: int) -> str:
    return str(_bytes(table, field), "utf-8")


def _tables(table: Table, field: int) -> Iterator[Table]:
    for index in range(_length(table, field)):
        yield Table(table.Bytes, table.Indirect(table.Vector(_offset(table, field)) + 4 * index))
