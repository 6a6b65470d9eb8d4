"""A .pte or a .ptd, before any runtime touches it. The layouts are ExecuTorch's program.fbs and flat_tensor.fbs."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ptekit.errors import PtekitError
from ptekit.formats.flatbuffer import Record, reading

SCALAR_TYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))),
    9: "complex64",
    10: "complex128",
    11: "bool",
    15: "bfloat16",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
_SCALARS = {2: ("int", "q"), 3: ("bool", "?"), 4: ("float", "d")}
_TENSOR, _STRING, _KERNEL_CALL, _DELEGATE_CALL = 5, 6, 1, 2

Span = tuple[int, int]


class _Field:
    """The numbers of the fields that are read."""

    PLANS, OLD_CONSTANTS, INLINE_DATA, SEGMENTS, CONSTANTS, STATES, NAMED = range(1, 8)  # Program
    NAME, VALUES, INPUTS, OUTPUTS, CHAINS, OPERATORS, DELEGATES, ARENAS = 0, *range(2, 9)  # ExecutionPlan
    INSTRUCTIONS = 2  # Chain
    TYPE, SIZES, ORDER, BUFFER, ALLOCATION, DYNAMISM, EXTRA = 0, 2, 3, 5, 6, 8, 9  # Tensor
    LOCATION = 2  # ExtraTensorInfo
    BACKEND, REFERENCE, SPECS = 0, 1, 2  # BackendDelegate
    WEIGHT_SEGMENTS, NAMED_DATA = 1, 2  # FlatTensor
    FIRST, SECOND = 0, 1  # The small tables: key and value, location and index, offset and size, a union.


@dataclass(frozen=True)
class Delegate:
    backend: str
    data: memoryview
    specs: dict[str, bytes]


@dataclass(frozen=True)
class Value:
    """An input or an output."""

    dtype: str
    shape: tuple[int, ...] | None = None
    """The largest, for a tensor."""
    is_dynamic: bool = False
    constant: Any = None
    """A number, a text, or a constant tensor's bytes and what follows them."""
    dim_order: tuple[int, ...] = ()


class MethodEntry:
    """Read its parts within `reading`."""

    def __init__(self, plan: Record, file: PteFile) -> None:
        self._plan, self._file = plan, file
        self.name, self.input_count = plan.text(_Field.NAME), plan.length(_Field.INPUTS)
        self.delegates = tuple(map(file.delegate, plan.items(_Field.DELEGATES)))
        self.arenas = plan.numbers(_Field.ARENAS, "q")[1:]

    @property
    def has_shared_state(self) -> bool:
        """ExecuTorch plans that in an arena of its own."""
        return len(self.arenas) > 1

    @property
    def inputs(self) -> list[Value]:
        return list(map(self._value, self._plan.numbers(_Field.INPUTS, "i")))

    @property
    def outputs(self) -> list[Value]:
        return list(map(self._value, self._plan.numbers(_Field.OUTPUTS, "i")))

    @cached_property
    def kernels(self) -> list[str]:
        names = ((x.text(_Field.FIRST), x.text(_Field.SECOND)) for x in self._plan.items(_Field.OPERATORS))
        return [".".join(filter(None, name)) for name in names]

    @cached_property
    def instructions(self) -> list[str | Delegate | None]:
        """Each is a kernel, a delegate, or a step of control flow."""
        callees: dict[int, Any] = {_KERNEL_CALL: self.kernels, _DELEGATE_CALL: self.delegates}
        return [
            callees[kind][x.part(_Field.SECOND).number(_Field.FIRST, "i")]
            if (kind := x.number(_Field.FIRST, "B")) in callees
            else None
            for x in self._steps()
        ]

    @property
    def writes_a_buffer(self) -> bool:
        """The one trace of state that has no initial values. An input may be written in the same way."""
        inputs = self._plan.numbers(_Field.INPUTS, "i")
        steps = zip(self._steps(), self.instructions, strict=True)
        copies = (x.part(_Field.SECOND) for x, callee in steps if callee == "aten::copy_")
        return any(x.numbers(_Field.SECOND, "i")[0] not in inputs for x in copies)

    @property
    def external_tensors(self) -> int:
        """How many of its constants lie in a .ptd."""
        held = (x for x in self._plan.items(_Field.VALUES) if x.number(_Field.FIRST, "B") == _TENSOR)
        return sum(
            bool((own := x.part(_Field.SECOND).child(_Field.EXTRA)) and own.number(_Field.LOCATION, "b")) for x in held
        )

    def _steps(self) -> Iterator[Record]:
        return (x for chain in self._plan.items(_Field.CHAINS) for x in chain.items(_Field.INSTRUCTIONS))

    def kernel_calls(self) -> Counter[str]:
        return Counter(x for x in self.instructions if isinstance(x, str))

    def _value(self, index: int) -> Value:
        held = self._plan.item(_Field.VALUES, index)
        if (kind := held.number(_Field.FIRST, "B")) in _SCALARS:
            name, layout = _SCALARS[kind]
            return Value(
                name, constant=held.part(_Field.SECOND).number(_Field.FIRST, layout, False if kind == 3 else 0)
            )
        if kind == _STRING:
            return Value("str", constant=held.part(_Field.SECOND).text(_Field.FIRST))
        if kind != _TENSOR:
            return Value("other")
        tensor = held.part(_Field.SECOND)
        code, buffer = tensor.number(_Field.TYPE, "b"), tensor.number(_Field.BUFFER, "I")
        return Value(
            SCALAR_TYPES.get(code, f"scalar type {code}"),
            tensor.numbers(_Field.SIZES, "i"),
            bool(tensor.number(_Field.DYNAMISM, "b")),
            self._file.constant(buffer) if buffer and not tensor.child(_Field.ALLOCATION) else None,
            tensor.numbers(_Field.ORDER, "B"),
        )


class PteFile:
    def __init__(self, content: Any, origin: str) -> None:
        if content[4:8] != b"ET12":
            raise PtekitError(f"{origin} is not an ExecuTorch program. Pass a .pte file.")
        self.content, self.program_size, start = content, len(content), 0
        with reading(origin):
            if content[8:12] == b"eh00":
                header_size, self.program_size, start, size = struct.unpack_from("<IQQQ", content, 12)
                _require_size(content, max(self.program_size, start + (size if header_size >= 32 else 0)), origin)
            self._root = root = Record(content)
            self._segments = _spans(root, _Field.SEGMENTS, start)
            self._inline = [_span(x, _Field.FIRST) for x in root.items(_Field.INLINE_DATA)]
            self.methods = [MethodEntry(plan, self) for plan in root.items(_Field.PLANS)]

    def delegate(self, entry: Record) -> Delegate:
        specs = {x.text(_Field.FIRST): x.copy(_Field.SECOND) for x in entry.items(_Field.SPECS)}
        return Delegate(entry.text(_Field.BACKEND), _view(self.content, self._delegate_span(entry)), specs)

    def constant(self, index: int) -> memoryview:
        if self._root.length(_Field.OLD_CONSTANTS):
            return self._root.item(_Field.OLD_CONSTANTS, index).data(_Field.FIRST)
        constants = self._root.part(_Field.CONSTANTS)
        whole = _view(self.content, self._segments[constants.number(_Field.FIRST, "I")])
        return whole[constants.numbers(_Field.SECOND, "Q")[index] :]

    def spans(self) -> dict[str, list[Span]]:
        """Say where each kind of data lies. A delegate's weights may lie within the constants."""
        root = self._root
        entries = (x for plan in root.items(_Field.PLANS) for x in plan.items(_Field.DELEGATES))
        constants = [x for x in [root.child(_Field.CONSTANTS)] if x and x.length(_Field.SECOND)]
        return {
            "delegates' weights": [self._segments[x.number(_Field.SECOND, "I")] for x in root.items(_Field.NAMED)],
            "delegates' programs": list(map(self._delegate_span, entries)),
            "constants": [
                *(self._segments[x.number(_Field.FIRST, "I")] for x in constants),
                *(_span(x, _Field.FIRST) for x in root.items(_Field.OLD_CONSTANTS)),
            ],
            "initial state": [self._segments[x.number(_Field.FIRST, "I")] for x in root.items(_Field.STATES)],
        }

    def _delegate_span(self, entry: Record) -> Span:
        reference = entry.part(_Field.REFERENCE)
        location, index = int(reference.number(_Field.FIRST, "B")), int(reference.number(_Field.SECOND, "I"))
        return (self._inline, self._segments)[location][index]


def read_methods(pte: bytes, origin: str) -> list[MethodEntry]:
    return PteFile(pte, origin).methods


def with_operator_renamed(pte: bytes, old: str, new: str) -> bytes:
    """Give a copy that calls another kernel, whose name must be no longer."""
    copy = bytearray(pte)
    for operator in (x for plan in Record(pte).items(_Field.PLANS) for x in plan.items(_Field.OPERATORS)):
        if operator.text(_Field.FIRST) == old:
            struct.pack_into(f"<I{len(old)}s", copy, operator.start(_Field.FIRST) - 4, len(new), new.encode())
    return bytes(copy)


def read_weights(ptd: bytes, origin: str) -> dict[str, memoryview]:
    if ptd[4:12] != b"FT01FH01":
        raise PtekitError(f"{origin} is not an ExecuTorch weights file. Copy the program's own .ptd there.")
    with reading(origin):
        start, size = struct.unpack_from("<QQ", ptd, 32)
        _require_size(ptd, start + size, origin)
        spans, entries = _spans(root := Record(ptd), _Field.WEIGHT_SEGMENTS, start), root.items(_Field.NAMED_DATA)
        return {x.text(_Field.FIRST): _view(ptd, spans[x.number(_Field.SECOND, "I")]) for x in entries}


def _require_size(content: bytes, size: int, origin: str) -> None:
    if len(content) < size:
        raise PtekitError(f"{origin} is cut short. Copy or export it again.")


def _spans(root: Record, field: int, start: int) -> list[Span]:
    pairs = ((start + x.number(_Field.FIRST, "Q"), x.number(_Field.SECOND, "Q")) for x in root.items(field))
    return [(offset, offset + size) for offset, size in pairs]


def _span(record: Record, field: int) -> Span:
    return record.start(field), record.start(field) + record.length(field)


def _view(content: Any, span: Span) -> memoryview:
    return memoryview(content)[span[0] : span[1]]
