"""Work that the exports of one model have in common, kept while a build goes through them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing(kept: dict[Hashable, Any]) -> Iterator[None]:
    """For exports that name the same model, weights, shapes and data."""
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)


def is_reusing() -> bool:
    return _kept.get() is not None


def reused(key: Hashable | Callable[[], Hashable], make: Callable[[], T]) -> T:
    """Outside a build, this only calls `make`. A key may hold the identity of a value that is itself reused.

    One that takes work to find is given as a function.
    """
    if (kept := _kept.get()) is None:
        return make()
    key = key() if callable(key) else key
    if key not in kept:
        kept[key] = make()
    return kept[key]  # type: ignore[no-any-return]
