"""Read a flatbuffer's fields by their numbers, which count from 0 in the schema. A union takes two."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flatbuffers.table import Table

from ptekit.errors import PtekitError
from ptekit.limits import GRAPH_BYTES

_LEAST_ALLOWANCE, _RECORD_COST = 1 << 20, 128


@contextmanager
def reading(origin: str) -> Iterator[None]:
    try:
        yield
    except (struct.error, TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise PtekitError(f"{origin} is damaged. Copy or export it again.") from error


class _Allowance:
    """Offsets may all lead to one table or text, so that a small file reads as a vast one."""

    def __init__(self, size: int) -> None:
        self._left = min(_LEAST_ALLOWANCE + 256 * size, GRAPH_BYTES)

    def spend(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise ValueError("it refers to more than it can hold")
        return count


class Record:
    def __init__(self, content: Any, pointer: int = 0, allowance: _Allowance | None = None) -> None:
        """`pointer` is the place of the offset that leads to it."""
        self._allowance = allowance or _Allowance(len(content))
        self._allowance.spend(_RECORD_COST)
        self._table = Table(content, pointer + struct.unpack_from("<I", content, pointer)[0])
        self.content = content

    def number(self, field: int, layout: str, default: int = 0) -> Any:
        offset = self._offset(field)
        return struct.unpack_from(f"<{layout}", self.content, self._table.Pos + offset)[0] if offset else default

    def numbers(self, field: int, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(
            f"<{self._allowance.spend(self.length(field))}{layout}", self.content, self.start(field)
        )

    def data(self, field: int) -> memoryview:
        return memoryview(self.content)[(start := self.start(field)) : start + self.length(field)]

    def text(self, field: int) -> str:
        return self.copy(field).decode()

    def copy(self, field: int) -> bytes:
        self._allowance.spend(self.length(field))
        return bytes(self.data(field))

    def child(self, field: int) -> Record | None:
        return (
            Record(self.content, self._table.Pos + offset, self._allowance) if (offset := self._offset(field)) else None
        )

    def part(self, field: int) -> Record:
        """Give a child that must be there."""
        if (child := self.child(field)) is None:
            raise LookupError(field)
        return child

    def item(self, field: int, index: int) -> Record:
        return Record(self.content, self.start(field) + 4 * range(self.length(field))[index], self._allowance)

    def items(self, field: int) -> Iterator[Record]:
        start = self.start(field)
        return (Record(self.content, start + 4 * index, self._allowance) for index in range(self.length(field)))

    def length(self, field: int) -> int:
        return int(self._table.VectorLen(offset)) if (offset := self._offset(field)) else 0

    def start(self, field: int) -> int:
        """Give the place of a vector's first element."""
        return int(self._table.Vector(offset)) if (offset := self._offset(field)) else 0

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))
