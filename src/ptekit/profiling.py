"""Where a program's time goes: by operator, by delegate and by the model's own modules."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError, UsageError
from ptekit.evidence import Evidence
from ptekit.files import PathLike, read_bytes
from ptekit.formats.etdump import Event, read_runs
from ptekit.formats.etrecord import ETRECORD_SUFFIX, Handles, Sources, is_anothers, read_sources
from ptekit.formats.flatbuffer import reading
from ptekit.formats.pte import Delegate, MethodEntry, PteFile
from ptekit.inspection import mapped
from ptekit.program import companion_path
from ptekit.report import Cost
from ptekit.schema import Schema
from ptekit.targets import target_for_backends
from ptekit.warm_up import start_runtime
from ptekit.worker import shared_worker

if TYPE_CHECKING:
    from ptekit.tensors import Tensors

_CALLS = ("OPERATOR_CALL", "DELEGATE_CALL")
_CPU = "the CPU's kernels"


class Profile(Schema):
    method: str
    measured_on: str
    runs: int
    total_ms: float
    """Each time is the median over the runs."""
    by_delegate: tuple[Cost, ...]
    by_operator: tuple[Cost, ...]
    by_module: tuple[Cost, ...]
    """Empty without an ETRecord. A path that ends in * stands for several modules, whose times are not known apart."""
    counters: dict[str, float]
    """What a delegate counts in a unit of its own, such as an NPU's cycles. None of it is a time."""
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Step:
    runner: str
    operator: str
    handles: Sequence[int]
    ms: float


@dataclass(frozen=True)
class Timing:
    steps: Sequence[Step]
    counters: Counter[str]
    runs: int
    total_ms: float


def profile(
    file: PathLike,
    *,
    method: str | None = None,
    etdump: PathLike | None = None,
    etrecord: PathLike | None = None,
    ticks_per_ms: float = 1e6,
) -> Profile:
    """Time a method on this host, or read the `etdump` that a device wrote."""
    if not ticks_per_ms > 0 or (etdump is None and ticks_per_ms != 1e6):
        raise UsageError("--ticks-per-ms is a positive number, for the clock of an --etdump.")
    entry = _entry(PteFile(pte := mapped(file), str(file)), method, str(file))
    dump = _dump_of_example(file, entry.name) if etdump is None else read_bytes(etdump)
    record = Path(etrecord).expanduser() if etrecord else companion_path(Path(file).expanduser(), ETRECORD_SUFFIX)
    if etrecord and is_anothers(record, pte):
        raise PtekitError(f"{record} is of another export than {file}. Export again with --etrecord.")
    sources = read_sources(record, entry.name) if record.exists() and not is_anothers(record, pte) else None
    timing = read_steps(entry, dump, str(etdump or file), sources.handles if sources else {}, ticks_per_ms)
    return Profile(
        method=entry.name,
        measured_on="this host" if etdump is None else f"whatever wrote {Path(etdump).name}",
        runs=timing.runs,
        total_ms=round(timing.total_ms, 4),
        by_delegate=costs((x.runner, x.ms) for x in timing.steps),
        by_operator=costs((x.operator, x.ms) for x in timing.steps),
        by_module=costs((_module(x.handles, sources), x.ms) for x in timing.steps) if sources else (),
        counters=dict(timing.counters.most_common()),
        notes=() if sources else ("For the times of the model's own modules, export with --etrecord.",),
    )


def read_steps(entry: MethodEntry, dump: bytes, origin: str, handles: Handles, ticks_per_ms: float = 1e6) -> Timing:
    runs = read_runs(dump, origin)
    # The first call also packs weights and touches memory, and a loop may take another path each time.
    runs = [run for run in runs[len(runs) > 1 :] if list(map(_identity, run)) == list(map(_identity, runs[-1]))]
    events = [(own[0], statistics.median(x.ticks for x in own)) for own in zip(*runs, strict=True)]
    counters: Counter[str] = Counter()
    with reading(origin):
        steps = list(_steps(entry, events, handles, ticks_per_ms, counters))
    whole = sum(ticks / ticks_per_ms for event, ticks in events if event.name == "Method::execute")
    return Timing(steps, counters, len(runs), whole or sum(x.ms for x in steps))


def dump_here(pte: bytes, method: str, inputs: Tensors) -> bytes:
    from ptekit.runtime import host
    from ptekit.tensors import pack

    return shared_worker().call("profiling the program", host.trace, pte, method, pack(inputs))


def _entry(file: PteFile, method: str | None, origin: str) -> MethodEntry:
    entries = {x.name: x for x in file.methods if x.input_count or x.name == FORWARD}
    if (name := method or (next(iter(entries)) if len(entries) == 1 else FORWARD)) not in entries:
        raise PtekitError(f"{origin} has no method named {name}. Choose from its methods: {', '.join(entries)}.")
    return entries[name]


def _dump_of_example(file: PathLike, name: str) -> bytes:
    start_runtime(verbose=False)
    from ptekit.runtime.loaded import load

    method = load(file).method(name)
    if method.target.evidence() is not Evidence.RAN or method.binary.ptd:
        raise PtekitError(
            f"a program for {method.target} cannot be timed here, and an emulator's cycles are no latency.\n"
            "  Run it on the device with the event tracer on, and pass that dump with --etdump."
        )
    return dump_here(method.binary.pte, name, method.integer_io.encode(method.example()))


def _identity(event: Event) -> tuple[str, int]:
    return event.name, event.instruction


def _steps(
    entry: MethodEntry,
    events: Sequence[tuple[Event, float]],
    handles_of: Handles,
    ticks_per_ms: float,
    counters: Counter[str],
) -> Iterator[Step]:
    """A delegate's own events come before the end of its call."""
    inner: list[tuple[str, float]] = []
    for event, ticks in events:
        if event.is_a_delegates:
            inner.append((re.sub(r" #\d+$", "", event.name), ticks))
        if event.name not in _CALLS:
            continue
        callee = entry.instructions[event.instruction] if 0 <= event.instruction < len(entry.instructions) else None
        if not isinstance(callee, Delegate if event.name == "DELEGATE_CALL" else str):
            raise PtekitError(f"the dump is not of this file's method {entry.name}. Pass the right file, or --method.")
        handles = handles_of.get(event.instruction, ())
        if isinstance(callee, str):
            yield Step(_CPU, callee.partition(".")[0], handles, ticks / ticks_per_ms)
            continue
        timed = target_for_backends({callee.backend}).timed_steps(callee.data, [name for name, _ in inner])
        for (name, count), handle in zip(inner, timed or [None] * len(inner), strict=True):
            if timed is None:
                counters[f"{callee.backend}: {name}"] += count  # type: ignore[assignment]
            else:
                own = [handle] if handle is not None and handle in handles else handles
                yield Step(callee.backend, name, own, count / ticks_per_ms)
                ticks -= count
        rest = f"{callee.backend}, between its steps" if timed else callee.backend
        yield Step(callee.backend, rest, handles, max(ticks, 0) / ticks_per_ms)
        inner = []


def _module(handles: Sequence[int], sources: Sources) -> str:
    paths = {sources.modules[handle] for handle in handles if handle in sources.modules}
    if len(paths) == 1:
        return paths.pop() or "(the model itself)"
    levels = map(set, zip(*(path.split(".") for path in paths if path), strict=False))
    return ".".join([*(names.pop() for names in takewhile(lambda names: len(names) == 1, levels)), "*"])


def costs(times: Iterable[tuple[str, float]]) -> tuple[Cost, ...]:
    groups = defaultdict(list)
    for name, ms in times:
        groups[name].append(ms)
    costs = (Cost(name=name, ms=round(sum(own), 4), calls=len(own)) for name, own in groups.items())
    return tuple(sorted(costs, key=lambda cost: -cost.ms))
