"""Announce and time the stages of a long job."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Times each stage and shows nothing. A subclass shows them by overriding `show` and `finish`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._stage = ""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """A stage within another is a part of that."""
        if self._stage:
            yield
            return
        self._stage, start = name, time.perf_counter()
        self.show(name)
        try:
            yield
        finally:
            self._stage = ""
        seconds = time.perf_counter() - start
        self.seconds[name] = round(self.seconds.get(name, 0) + seconds, 2)
        self.finish(name, seconds)

    def count(self, items: Iterable[T], noun: str) -> Iterator[T]:
        for number, item in enumerate(items, 1):
            self.show(f"{self._stage}: {noun} {number}")
            yield item

    def show(self, status: str) -> None:
        """Called when the work in hand changes."""

    def finish(self, stage: str, seconds: float) -> None:
        """Called when a stage is done."""
