"""The bytes that the runtime loads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pickle import PickleBuffer
from typing import Any, SupportsIndex

FORWARD = "forward"
WEIGHTS_SUFFIX = ".ptd"

FindWeights = Callable[[str], tuple[bytes, str]]
"""Given the file name that a program itself states, reads its weights, and says where they were."""


def constant_names(method: str) -> tuple[str, str]:
    """Name the constant methods that hold a method's description and its example."""
    suffix = "" if method == FORWARD else f"_{method}"
    return f"ptekit_metadata{suffix}", f"ptekit_example{suffix}"


@dataclass(frozen=True)
class Binary:
    pte: bytes = field(default=b"", repr=False)
    ptd: bytes | None = field(default=None, repr=False)
    """The weights, where the back end keeps them in a file of their own."""
    receipt: tuple[str, bytes] | None = field(default=None, compare=False, repr=False)
    """A ticket, and the bytes that the worker which compiled them may still have under it."""

    @property
    def ticket(self) -> str | None:
        return self.receipt[0] if self.receipt and self.receipt[1] is self.pte else None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Let the bytes cross to and from the worker without a copy."""
        files = (x if x is None or int(protocol) < 5 else PickleBuffer(x) for x in (self.pte, self.ptd))
        return Binary, tuple(files)
