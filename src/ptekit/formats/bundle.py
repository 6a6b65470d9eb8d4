"""A BundledProgram: a program with test cases. The layout is ExecuTorch's bundled_program_schema.fbs.

ExecuTorch's own writer spells every byte out in JSON, which takes gigabytes for a model of ordinary size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from flatbuffers import Builder

from ptekit.errors import PtekitError
from ptekit.formats.pte import SCALAR_TYPES
from ptekit.tensors import dtype_name, raw_bytes

if TYPE_CHECKING:
    from torch import Tensor

BUNDLE_SUFFIX = ".bpte"
_VERSION, _TENSOR = 2, 1
_CODES = {name: code for code, name in SCALAR_TYPES.items()}
_MOST_BYTES = 2**31 - 2**20

Case = tuple[Sequence["Tensor"], Sequence["Tensor"]]
"""Inputs, and the outputs that are expected."""


def write_bundle(pte: bytes, cases: Mapping[str, Sequence[Case]]) -> bytes:
    size = len(pte) + sum(x.nbytes for own in cases.values() for case in own for side in case for x in side)
    if size > _MOST_BYTES:
        raise PtekitError("a bundle holds at most 2 GB. Leave out --bundle, and use 'ptekit check --write-inputs'.")
    builder = Builder(size + (1 << 16))

    def data(content: bytes, alignment: int) -> int:
        builder.Prep(alignment, len(content))
        return int(builder.CreateByteVector(content))

    def vector(items: Sequence[int], *, of_numbers: bool = False) -> int:
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            (builder.PrependInt32 if of_numbers else builder.PrependUOffsetTRelative)(item)
        return int(builder.EndVector())

    def table(*children: int, first: tuple[str, int] | None = None) -> int:
        """`first` is a number that comes before the children, with its type."""
        builder.StartObject(len(children) + bool(first))
        if first:
            getattr(builder, f"Prepend{first[0]}Slot")(0, first[1], 0)
        for field, child in enumerate(children, bool(first)):
            builder.PrependUOffsetTRelativeSlot(field, child, 0)
        return int(builder.EndObject())

    def value(x: Tensor) -> int:
        parts = vector(x.shape, of_numbers=True), data(raw_bytes(x).tobytes(), 16), data(bytes(range(x.ndim)), 4)
        return table(table(*parts, first=("Int8", _CODES[dtype_name(x.dtype)])), first=("Uint8", _TENSOR))

    program = data(pte, 128)
    suites = [
        table(builder.CreateString(name), vector([table(*(vector(list(map(value, x))) for x in case)) for case in own]))
        for name, own in sorted(cases.items())
    ]
    builder.Finish(table(vector(suites), program, first=("Uint32", _VERSION)), b"BP08")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])
