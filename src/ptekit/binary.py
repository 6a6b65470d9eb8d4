"""The bytes that the runtime loads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

FORWARD = "forward"
WEIGHTS_SUFFIX = ".ptd"

FindWeights = Callable[[str], tuple[bytes, str]]
"""Given the file name that a program itself states, reads its weights, and says where they were."""


@dataclass(frozen=True)
class Binary:
    pte: bytes = field(default=b"", repr=False)
    ptd: bytes | None = field(default=None, repr=False)
    """The weights, where the back end keeps them in a file of their own."""
