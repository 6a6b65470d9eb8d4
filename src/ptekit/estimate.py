"""What a vendor's compiler expects of the chip. Nothing in it is measured."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """For one call, and for the delegated operations alone."""

    by: str
    assuming: str
    cycles: int
    ms: float
    sram_bytes: int
