"""In the worker: the program that was compiled last, so that its check need not send it back."""

from __future__ import annotations

import uuid

from ptekit.binary import Binary
from ptekit.targets.flow import Forward

_kept: dict[str, tuple[Binary, Forward | None]] = {}


def keep(binary: Binary, stand_in: Forward | None) -> str:
    """`stand_in` runs in place of a program that needs a chip which this host lacks. Give the ticket for both."""
    forget()
    _kept[ticket := uuid.uuid4().hex] = binary, stand_in
    return ticket


def take(ticket: str) -> tuple[Binary, Forward | None] | None:
    return _kept.pop(ticket, None)


def forget() -> None:
    _kept.clear()
