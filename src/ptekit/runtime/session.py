"""One loaded copy of a program's method, or of several that share state."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from functools import partial

from ptekit.binary import FORWARD, Binary
from ptekit.errors import PtekitError
from ptekit.report import Latency
from ptekit.runtime import host
from ptekit.targets.base import Target
from ptekit.tensors import Tensors, pack, unpack
from ptekit.worker import Worker, shared_worker

_handles = itertools.count()
# A finalizer may run in the middle of a call, so it only leaves word here.
_abandoned: deque[int] = deque()


class Session:
    def __init__(self, binary: Binary, target: Target, *methods: str, may_have_state: bool = True) -> None:
        self._binary, self._target, self._may_have_state = binary, target, may_have_state
        self._methods = methods or (FORWARD,)
        self._handle = next(_handles)
        self._has_run = False
        self._worker = self._open()
        self._abandon = weakref.finalize(self, _abandoned.append, self._handle)

    def run(self, inputs: Tensors, method: str | None = None) -> Tensors:
        method = method or self._methods[0]
        if not self._worker.is_usable:
            if self._has_run and self._may_have_state:
                raise PtekitError("the process that held this program's state is gone. Load the file again.")
            self._worker = self._open()
        self._has_run = True
        with self._worker.spoilt_by_faults(self._target.faults_spoil_process):
            return unpack(self._worker.call("running the program", host.run, self._handle, method, pack(inputs)))

    def measure(self, inputs: Tensors) -> Latency:
        return self._worker.call("timing the program", host.measure, self._handle, self._methods[0], pack(inputs))

    def close(self) -> None:
        self._abandon()
        _close_abandoned(self._worker)

    def _open(self) -> Worker:
        worker = shared_worker()
        _close_abandoned(worker)
        load, ticket = partial(worker.call, "loading the program"), self._binary.ticket
        if not ticket or not load(host.open_latest, self._handle, self._target, ticket, self._methods):
            load(host.open_program, self._handle, self._target, self._binary, self._methods)
        return worker


def _close_abandoned(worker: Worker) -> None:
    if _abandoned and worker.is_usable:
        worker.begin(host.close_programs, [_abandoned.popleft() for _ in range(len(_abandoned))])
