"""Fill an order in a process of its own, which keeps its imports and the last model's capture for the next."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ptekit
from ptekit.errors import PtekitError
from ptekit.fleet.orders import Order
from ptekit.preflight import settle, source_of
from ptekit.report import Report
from ptekit.reuse import reusing
from ptekit.worker import Worker, WorkerError

_kept: dict[Hashable, dict[Hashable, Any]] = {}


@dataclass(frozen=True)
class Outcome:
    files: dict[str, bytes] = field(default_factory=dict)
    """By name, with the program last."""
    report: Report | None = None
    error: str | None = None
    seconds: float = 0.0
    was_killed: bool = False
    """As for lack of memory, so that it may go through alone."""


def source_key(order: Order) -> Hashable:
    own = order.options
    return order.model, own.weights, own.shapes, own.data, own.text_columns, own.label_column, own.check_samples


class Host:
    def __init__(self, threads: int) -> None:
        self._environment = {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "PASSIVE"}
        self._worker: Worker | None = None
        self._last: Order | None = None

    def fill(self, order: Order, verbose: bool) -> Outcome:
        if self._last and source_of(self._last.model) == "factory" and source_key(self._last) != source_key(order):
            self.stop()  # The user's code may have changed anything in that process.
        self._last = order
        if self._worker is None or not self._worker.is_usable:
            self._worker = Worker(environment=self._environment)
        self._worker.verbose, start = verbose, time.perf_counter()
        try:
            return self._worker.call("the export", _fill, order, verbose, limit=(order.time_limit, "time_limit"))
        except WorkerError as error:
            self.stop()  # It may be in any state.
            return Outcome(error=str(error), seconds=time.perf_counter() - start, was_killed=error.was_killed)

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fill(order: Order, verbose: bool) -> Outcome:
    from ptekit.warm_up import start_compiler

    if (key := source_key(order)) not in _kept:
        _kept.clear()
    start, options = time.perf_counter(), order.options
    try:
        # So that the compiler's imports overlap this process's own.
        own = settle(
            order.target, order.precision, options.plan, sdk_python=options.sdk_python, dry_run=options.dry_run
        )
        start_compiler(own[0], verbose=verbose)
        with reusing(_kept.setdefault(key, {})):
            program = ptekit.export(
                order.model,
                target=order.target,
                precision=order.precision,
                detail=order.report,
                verbose=verbose,
                **dict(options),
            )
    except PtekitError as error:
        return Outcome(error=str(error), seconds=time.perf_counter() - start)
    name = f"{order.stem}.pte"
    files = {path.name: x for path, x in program.companion_files(Path(os.devnull, name), plan=order.save_plan).items()}
    files |= {f"{order.stem}.html": program.report.to_html().encode()} if order.report else {}
    files |= {} if options.dry_run else {name: program.buffer}
    return Outcome(files, program.report.model_copy(update={"detail": None}), None, time.perf_counter() - start)
