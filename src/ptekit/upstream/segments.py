"""Store once the bytes that both a delegate and a CPU kernel read, as those of a tied embedding table."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from executorch.exir._serialize import _program, _serialize
from executorch.exir.schema import DataSegment, NamedData

_LEAST_BYTES = 1 << 16


@contextmanager
def sharing_constants() -> Iterator[None]:
    """ExecuTorch writes constants and delegates' data apart. A segment is only a range, so one may lie in another."""
    with patch.object(_serialize, "serialize_pte_binary", _serialize_sharing):
        yield


def _serialize_sharing(pte_file: Any, **options: Any) -> Any:
    named, constants = pte_file.named_data, [x.storage for x in pte_file.program.constant_buffer]
    large = {bytes(x): index for index, x in enumerate(constants) if len(x) >= _LEAST_BYTES}
    sizes, entries = set(map(len, large)), named.pte_data if named else {}
    contents = {key: named.buffers[entry.buffer_index] for key, entry in entries.items()}
    alignment = options.get("constant_tensor_alignment") or _program.ALIGNMENT
    shared = {
        key: large[content]
        for key, content in contents.items()
        if len(content) in sizes and content in large and not alignment % entries[key].alignment
    }
    if not shared:
        return _program.serialize_pte_binary(pte_file, **options)
    stock = _program._program_to_flatbuffer

    def with_shared(program: Any, **settings: Any) -> Any:
        home = program.segments[program.constant_segment.segment_index]
        for key, index in shared.items():
            program.named_data.append(NamedData(key, len(program.segments)))
            offset = home.offset + program.constant_segment.offsets[index]
            program.segments.append(DataSegment(offset, len(constants[index])))
        _sort_segments(program)
        return stock(program, **settings)

    rest = copy.copy(named)
    rest.pte_data = {key: entry for key, entry in entries.items() if key not in shared}
    with patch.object(_program, "_program_to_flatbuffer", with_shared):
        return _program.serialize_pte_binary(replace(pte_file, named_data=rest), **options)


def _sort_segments(program: Any) -> None:
    """The schema lists them by offset."""
    order = sorted(range(len(program.segments)), key=lambda index: program.segments[index].offset)
    places = {old: new for new, old in enumerate(order)}
    program.segments = [program.segments[old] for old in order]
    for user in (program.constant_segment, *(program.mutable_data_segments or ()), *program.named_data):
        user.segment_index = places[user.segment_index]
    for delegate in (x for plan in program.execution_plan for x in plan.delegates):
        if delegate.processed.location == _program.DataLocation.SEGMENT:
            delegate.processed.index = places[delegate.processed.index]
