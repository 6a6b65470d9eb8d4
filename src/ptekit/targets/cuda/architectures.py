"""What a compiler must know of a GPU that is not there. The limits are those of libcu++'s `cuda::arch_traits`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    sm: int
    shared_kb: int
    """The most shared memory that one block can have."""
    threads: int
    """The most that one multiprocessor holds."""
    multiprocessors: int
    """Of a typical GPU. This steers only the choice of tiles."""
    is_arm_only: bool = False
    """Whether it exists only on a chip with Arm CPUs."""


ARCHITECTURES = {
    f"sm_{own.sm}": own
    for own in (
        Architecture(75, 64, 1024, 40),
        Architecture(80, 163, 2048, 108),
        Architecture(86, 99, 1536, 72),
        Architecture(87, 163, 1536, 16, is_arm_only=True),
        Architecture(89, 99, 1536, 58),
        Architecture(90, 227, 2048, 132),
        Architecture(100, 227, 2048, 148),
        Architecture(103, 227, 2048, 148),
        Architecture(110, 227, 1536, 20, is_arm_only=True),
        Architecture(120, 99, 1536, 84),
        Architecture(121, 99, 1536, 48, is_arm_only=True),
    )
}
