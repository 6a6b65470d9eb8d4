"""The worker's side: answer calls until the parent goes away."""

from __future__ import annotations

import errno
import gc
import os
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from ptekit.errors import CompilerFaultError, PtekitError, describe, explained
from ptekit.worker import scratch
from ptekit.worker.channel import Message, receive


def serve(descriptor: int) -> None:
    # No faulthandler: once OpenVINO has run, a signal cannot reach its handler, and every crash becomes a SIGSEGV.
    gc.set_threshold(100_000, 1, 1)  # Importing and tracing make millions of objects, most of which stay alive.
    scratch.adopt(place := os.environ.pop(scratch.VARIABLE))
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_die_with_parent, args=(os.getppid(), place), daemon=True).start()
    # The parent may go away in the middle of a message.
    with suppress(OSError, EOFError), socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as requests:
        while requests.peek(1):
            _answer(channel, *receive(requests))
    _end(place)


def _answer(channel: socket.socket, call: Message, wants_reply: bool) -> None:
    reply: tuple[Any, str | None]
    try:
        with explained("the worker cannot read its task", "Define a target in a module of its own, not in __main__."):
            function, args = call.value()
        reply = function(*args), None
    except Exception as error:
        traceback.print_exc()
        is_fault = isinstance(error, CompilerFaultError) or not isinstance(error, PtekitError)
        reply = is_fault, describe(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # No operation is to blame.
            reply = False, f"{error.strerror}, for temporary files. Free some room, or set TMPDIR."
    if wants_reply:
        Message.of(reply).send(channel)


def _die_with_parent(parent: int, place: str) -> None:
    """A parent that is killed cannot stop us, and a long compile would not notice the closed socket."""
    while os.getppid() == parent:
        time.sleep(0.5)
    _end(place)


def _end(place: str) -> None:
    scratch.remove(place)
    os.killpg(0, signal.SIGKILL)
