"""The process in which compilers and runtimes run, so that a crash or a hang in them becomes an error."""

from __future__ import annotations

import atexit
import os
import pickle
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import ptekit
from ptekit.errors import PtekitError, explained
from ptekit.worker import scratch
from ptekit.worker.channel import Message, receive

T = TypeVar("T")

TIME_LIMIT_VARIABLE = "PTEKIT_TIME_LIMIT"
_DEFAULT_SECONDS = 1800
_COMPLAINT = re.compile(r"^\[\w+\.(cpp|h):\d+\]|\[ERROR\]|what\(\)|Fatal Python error")
_ALWAYS_LOGGED = re.compile("unexpected GraphHtpSettings option")
_SERVE = "from ptekit.worker.server import serve; serve(int(sys.argv[1]))"
_START = f"import sys; sys.path[:] = sys.argv[2:]; {_SERVE}"
# Another interpreter gets this package, and nothing else that is installed beside it.
_START_ELSEWHERE = (
    "import importlib.util, sys; sys.path[:] = filter(None, sys.path); "
    "spec = importlib.util.spec_from_file_location('ptekit', sys.argv[2]); "
    "sys.modules['ptekit'] = package = importlib.util.module_from_spec(spec); "
    f"spec.loader.exec_module(package); {_SERVE}"
)


class WorkerError(PtekitError):
    """A call failed in the worker, crashed it or ran out of time."""

    def __init__(self, message: str, *, is_fault: bool = False, was_killed: bool = False) -> None:
        super().__init__(message)
        self.was_killed = was_killed
        self.is_fault = is_fault
        """Whether another library crashed or raised, as opposed to a refusal of ours or a lack of time."""


class Worker:
    """A fresh interpreter, not a fork or a `multiprocessing` child: it never imports the caller's `__main__`."""

    def __init__(self, python: str | None = None, environment: Mapping[str, str] = {}) -> None:
        self.verbose = False
        self._lock = threading.Lock()
        with explained("cannot make a temporary file", "Free some room, or set TMPDIR."):
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._log_read = 0
        self._scratch = scratch.new_place()
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        channel = str(theirs.fileno())
        own = [sys.executable, "-P", "-u", "-c", _START, channel, *map(os.path.abspath, sys.path)]
        with theirs:
            self._process = subprocess.Popen(
                [python, "-E", "-B", "-u", "-c", _START_ELSEWHERE, channel, ptekit.__file__] if python else own,
                env={**os.environ, **environment, scratch.VARIABLE: self._scratch},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only us, and we can end the worker's children with it.
            )
        self._owner = os.getpid()

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def begin(self, function: Callable[..., object], *args: Any) -> None:
        """Start `function(*args)` and return at once. Its result and its errors are dropped."""
        with self._lock, suppress(OSError):
            Message.of((function, args)).send(self._socket)

    def call(
        self,
        what: str,
        function: Callable[..., T],
        *args: Any,
        meanwhile: Callable[[], None] = lambda: None,
        limit: tuple[float, str] | None = None,
    ) -> T:
        """Return `function(*args)`. `what` names the work in an error, as in "lowering for xnnpack".

        `meanwhile` runs here while the worker is busy, and so must not call it. `limit` has the seconds
        that are allowed, and the name of the setting that gave them.
        """
        request = Message.of((function, args))
        seconds, setting = limit or (_time_limit(), TIME_LIMIT_VARIABLE)
        with self._lock:
            try:
                value, failure = self._exchange(request, seconds, meanwhile)
            except TimeoutError:
                self.stop()
                advice = f"To allow more, set {setting} to a number of seconds."
                raise WorkerError(f"{what} did not finish in {seconds:g} s. {advice}") from None
            except (OSError, EOFError, pickle.UnpicklingError):
                message = f"{what} crashed ({self._cause_of_death()}).{self._last_words()}"
                was_killed = self._process.returncode == -signal.SIGKILL
                raise WorkerError(message, is_fault=not was_killed, was_killed=was_killed) from None
            except BaseException:
                self.stop()  # Its reply would be taken for the next call's.
                raise
            if failure is not None:
                raise WorkerError(
                    f"{what} failed: {failure}{self._last_words() if value else ''}", is_fault=bool(value)
                )
            self._read_log()
        return cast(T, value)

    @contextmanager
    def spoilt_by_faults(self, is_so: bool) -> Iterator[Worker]:
        try:
            yield self
        except WorkerError as error:
            if is_so and error.is_fault:
                self.stop()
            raise

    def stop(self) -> None:
        if self.is_usable:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._owner == os.getpid():
            scratch.remove(self._scratch)

    def _exchange(self, request: Message, seconds: float, meanwhile: Callable[[], None]) -> tuple[Any, str | None]:
        deadline = time.monotonic() + seconds
        self._socket.settimeout(seconds)
        request.send(self._socket, wants_reply=True)
        meanwhile()
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while not selector.select(0.2):
                if time.monotonic() > deadline:
                    raise TimeoutError
                if self.verbose:
                    self._read_log()
        return cast(tuple[Any, str | None], receive(self._replies)[0].value())

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.stop()
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return "killed, perhaps for lack of memory"
        return f"exit status {status}" if status >= 0 else str(signal.strsignal(-status))

    def _read_log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), size - self._log_read, self._log_read).decode(errors="replace")
        self._log_read = size
        if self.verbose:
            sys.stderr.write(text)
        return text

    def _last_words(self) -> str:
        """Quote native code's complaints, which reach us through its log and not through an exception."""
        lines = [line.strip()[:240] for line in self._read_log().splitlines() if _COMPLAINT.search(line)]
        lines = [line for line in lines if not _ALWAYS_LOGGED.search(line)]
        return "".join(f"\n  {line}" for line in list(dict.fromkeys(lines))[:3])


def _time_limit() -> float:
    text = os.environ.get(TIME_LIMIT_VARIABLE, str(_DEFAULT_SECONDS))
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise PtekitError(f"{TIME_LIMIT_VARIABLE} is {text!r}. Set it to a number of seconds above 0.")


_shared: dict[tuple[str | None, frozenset[tuple[str, str]]], Worker] = {}


def shared_worker(python: str | None = None, environment: Mapping[str, str] = {}) -> Worker:
    """Return the worker in our interpreter or in `python`. Start one if it has died, or we are a fork of its owner.

    A worker with an `environment` of its own replaces the last such, since each takes about a gigabyte.
    """
    key = python, frozenset(environment.items())
    worker = _shared.get(key)
    if worker is None or not worker.is_usable:
        for (_, variables), other in _shared.items():
            if other is worker or (variables and environment):
                other.stop()
        _shared[key] = Worker(python, environment)
        _shared[key].verbose = worker is not None and worker.verbose
    return _shared[key]


@atexit.register
def stop_workers() -> None:
    for worker in _shared.values():
        worker.stop()
