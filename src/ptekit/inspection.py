"""Describe any .pte from its bytes alone: nothing in it is run, and no back end is needed."""

from __future__ import annotations

import json
import math
import mmap
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ptekit.binary import constant_names
from ptekit.errors import PtekitError
from ptekit.files import PathLike, as_path
from ptekit.formats.flatbuffer import reading
from ptekit.formats.pte import MethodEntry, PteFile, Span, Value
from ptekit.plan import Plan
from ptekit.schema import Schema

_CACHE_KERNEL = "llama::update_cache"


class Port(Schema):
    """An input or an output."""

    name: str | None = None
    dtype: str
    shape: tuple[int, ...] | None
    """The largest, for a tensor."""
    smallest: tuple[int, ...] | None = None
    """Where the file says so. ExecuTorch itself stores only the largest."""
    is_dynamic: bool
    dim_order: tuple[int, ...] | None = None
    """Unless it is contiguous."""

    def __str__(self) -> str:
        sizes = zip(self.smallest or self.shape or (), self.shape or (), strict=True)
        shape = ", ".join(str(high) if low == high else f"{low}..{high}" for low, high in sizes)
        text = (
            self.dtype + f"[{shape}]" * (self.shape is not None) + " at most" * (self.is_dynamic and not self.smallest)
        )
        text += f" in dim order {list(self.dim_order)}" if self.dim_order else ""
        return f"{self.name}: {text}" if self.name else text


class Backend(Schema):
    id: str
    partitions: int
    compile_specs: tuple[str, ...]


class MethodSummary(Schema):
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    delegates: tuple[Backend, ...]
    kernel_calls: dict[str, int]
    planned_bytes: int


class Source(Schema):
    model: str
    made_with: dict[str, str]
    plan: Plan | None
    """None if a later ptekit wrote it."""


class Inspection(Schema):
    size_bytes: int
    bytes: dict[str, int]
    """They add up to the size. What a delegate and a kernel share counts once, for the delegate."""
    methods: tuple[MethodSummary, ...]
    constants: dict[str, Any]
    """What the methods with no input return: a number or several, or the type of a tensor."""
    kernels: tuple[str, ...]
    """All that the runtime must be built with."""
    has_state: bool
    external_tensors: int
    """The constants that lie in a .ptd, beside any that a delegate keeps there."""
    source: Source | None
    """None unless ptekit wrote the file, and it is not bare."""


def inspect(file: PathLike) -> Inspection:
    """Describe a .pte, ours or not, without loading it."""
    return describe(PteFile(mapped(file), str(file)), str(file))


def mapped(file: PathLike) -> Any:
    """Give the file's bytes, of which only those that are used are read."""
    try:
        with (path := as_path(file)).open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise PtekitError(f"cannot read {file}: {error.strerror}.") from error


def describe(file: PteFile, origin: str) -> Inspection:
    with reading(origin):
        real = [x for x in file.methods if x.input_count or any(x.instructions)]
        constants = {x.name: x.outputs for x in file.methods if not (x.input_count or any(x.instructions))}
        ours = {
            name: _bytes(*constants.pop(name)) for x in real for name in constant_names(x.name) if name in constants
        }
        about = {x.name: json.loads(ours.get(constant_names(x.name)[0], b"null")) for x in real}
        first = next(filter(None, about.values()), None)
        kernels, sizes = sorted({name for x in real for name in x.kernels}), _sizes(file, sum(map(len, ours.values())))
        return Inspection(
            size_bytes=len(file.content),
            bytes=sizes,
            methods=tuple(_summary(x, about[x.name]) for x in real),
            constants={name: _constant(values) for name, values in constants.items()},
            kernels=tuple(kernels),
            has_state="initial state" in sizes
            or any(name.startswith(_CACHE_KERNEL) for name in kernels)
            or any(x.writes_a_buffer for x in real),
            external_tensors=max((x.external_tensors for x in real), default=0),
            source=_source(first) if first else None,
        )


def _source(about: Mapping[str, Any]) -> Source:
    is_known = about["plan"]["version"] == Plan.model_fields["version"].default
    return Source(model=about["model"], made_with=about["made_with"], plan=about["plan"] if is_known else None)


def _bytes(value: Value) -> bytes:
    return bytes(value.constant[: math.prod(value.shape or ())])


def _constant(values: list[Value]) -> Any:
    each = [x.constant if x.shape is None else str(_port(x)) for x in values]
    return each[0] if len(each) == 1 else each


def _summary(method: MethodEntry, about: Mapping[str, Any] | None) -> MethodSummary:
    specs = about["signature"]["inputs"] if about else [None] * method.input_count
    backends = Counter(x.backend for x in method.delegates)
    keys = {name: sorted({key for x in method.delegates if x.backend == name for key in x.specs}) for name in backends}
    return MethodSummary(
        name=method.name,
        inputs=tuple(_port(*pair) for pair in zip(method.inputs, specs, strict=True)),
        outputs=tuple(map(_port, method.outputs)),
        delegates=tuple(Backend(id=x, partitions=n, compile_specs=tuple(keys[x])) for x, n in backends.items()),
        kernel_calls=dict(method.kernel_calls().most_common()),
        planned_bytes=sum(method.arenas),
    )


def _port(value: Value, spec: Mapping[str, Any] | None = None) -> Port:
    smallest = spec and tuple(size["min"] if isinstance(size, dict) else size for size in spec["shape"])
    fits = value.is_dynamic and smallest and len(smallest) == len(value.shape or ())
    return Port(
        name=spec["name"] if spec else None,
        dtype=value.dtype,
        shape=value.shape,
        smallest=tuple(smallest or ()) if fits else None,
        is_dynamic=value.is_dynamic,
        dim_order=None if list(value.dim_order) == sorted(value.dim_order) else value.dim_order,
    )


def _sizes(file: PteFile, described: int) -> dict[str, int]:
    sizes, counted, before = {}, [], 0
    for kind, spans in {**file.spans(), "graph": [(0, file.program_size)], "padding": [(0, len(file.content))]}.items():
        counted += spans
        sizes[kind], before = (total := _covered(counted)) - before, total
    sizes["ptekit's description"] = min(described, sizes["constants"])
    sizes["constants"] -= sizes["ptekit's description"]
    return {kind: size for kind, size in sorted(sizes.items(), key=lambda pair: -pair[1]) if size}


def _covered(spans: Iterable[Span]) -> int:
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
