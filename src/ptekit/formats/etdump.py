"""The timed events of an ETDump. The layout is ExecuTorch's etdump_schema_flatcc.fbs."""

from __future__ import annotations

from dataclasses import dataclass

from ptekit.errors import PtekitError
from ptekit.formats.flatbuffer import Record, reading

_RUNS = 1  # ETDump
_RUN_NAME, _EVENTS = 0, 3  # RunData
_PROFILE = 0  # Event
_NAME, _INSTRUCTION, _STEP_NUMBER, _STEP_NAME, _START, _END = 0, 2, 3, 4, 6, 7  # ProfileEvent


@dataclass(frozen=True)
class Event:
    name: str
    instruction: int
    ticks: int
    is_a_delegates: bool
    """Whether a delegate reported it, in a unit of its own choice."""


def read_runs(content: bytes, origin: str) -> list[list[Event]]:
    """Give the events of each call of a method."""
    # The runtime writes its size before it.
    pointer = next((place for place in (4, 0) if content[place + 4 : place + 8] == b"ED00"), None)
    if pointer is None:
        raise PtekitError(f"{origin} is not an ETDump. Pass the file that a runner wrote with its event tracer on.")
    with reading(origin):
        calls = (run for run in Record(content, pointer).items(_RUNS) if run.text(_RUN_NAME) == "Execute")
        runs = [[_event(own) for x in run.items(_EVENTS) if (own := x.child(_PROFILE))] for run in calls]
    if not any(runs):
        raise PtekitError(f"{origin} holds no timed call. Build the runner with EXECUTORCH_ENABLE_EVENT_TRACER.")
    return [run for run in runs if run]


def _event(record: Record) -> Event:
    number, step = record.number(_STEP_NUMBER, "i", -1), record.text(_STEP_NAME)
    return Event(
        step or record.text(_NAME) or f"step {number}",
        record.number(_INSTRUCTION, "i", -1),
        record.number(_END, "Q") - record.number(_START, "Q"),
        bool(step) or number >= 0,
    )
