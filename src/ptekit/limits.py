"""The most that ptekit reads from a file, which may be a stranger's. docs/safety.md lists these."""

from __future__ import annotations

from ptekit.errors import PtekitError

SETTINGS_BYTES = 1 << 24
PROGRAM_BYTES = 1 << 36
TABLE_BYTES = 1 << 30
TENSOR_BYTES = 1 << 32
GRAPH_BYTES = 1 << 29
PIXELS = 178_956_970  # Pillow's own.
FOLDER_DEPTH = 64


def require_within(count: float, most: int, unit: str, what: object, fix: str) -> None:
    if count > most:
        raise PtekitError(f"{what} has {count:,.0f} {unit}, and ptekit takes up to {most:,}. {fix}")
