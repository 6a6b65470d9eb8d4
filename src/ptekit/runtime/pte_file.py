"""Read the little that we need from a .pte before any runtime touches it. The layout is ExecuTorch's program.fbs."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from flatbuffers.table import Table

from ptekit.errors import PtekitError

# Field numbers: Program.execution_plan, ExecutionPlan.delegates and BackendDelegate.id.
_PLANS, _DELEGATES, _ID = 1, 7, 0


def backend_ids(pte: bytes, origin: str) -> set[str]:
    """Name the delegates that the file needs. ExecuTorch's own reader takes seconds to import."""
    if pte[4:8] != b"ET12":
        raise PtekitError(f"{origin} is not an ExecuTorch program. Pass a .pte file.")
    try:
        if pte[8:12] == b"eh00":
            header_size, program_size, segments_start, segments_size = struct.unpack_from("<IQQQ", pte, 12)
            if len(pte) < max(program_size, segments_start + (segments_size if header_size >= 32 else 0)):
                raise PtekitError(f"{origin} is cut short. Copy or export it again.")
        root = Table(pte, struct.unpack_from("<I", pte)[0])
        delegates = (delegate for plan in _tables(root, _PLANS) for delegate in _tables(plan, _DELEGATES))
        return {delegate.String(delegate.Pos + _offset(delegate, _ID)).decode() for delegate in delegates}
    except (struct.error, TypeError, ValueError) as error:
        raise PtekitError(f"{origin} is damaged. Copy or export it again.") from error


def _offset(table: Table, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _tables(table: Table, field: int) -> Iterator[Table]:
    if offset := _offset(table, field):
        for index in range(table.VectorLen(offset)):
            yield Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index))
