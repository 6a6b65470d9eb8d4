"""In the worker: what can run in place of the latest program, if that needs a chip which this host lacks."""

from __future__ import annotations

from ptekit.errors import PtekitError
from ptekit.targets.flow import Forward

_latest: dict[bytes, Forward] = {}


def keep(pte: bytes, stand_in: Forward | None) -> None:
    _latest.clear()
    if stand_in is not None:
        _latest[pte] = stand_in


def take(pte: bytes) -> Forward:
    if pte not in _latest:
        raise PtekitError("what went into the vendor's compiler is no longer at hand. Export again.")
    return _latest.pop(pte)
