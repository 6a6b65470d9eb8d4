"""What the check is to judge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ptekit.binary import Binary
from ptekit.capture import Captured
from ptekit.graph import Graph
from ptekit.integer_io import IntegerIo
from ptekit.precision import Precision
from ptekit.targets.base import Target
from ptekit.targets.flow import Setting


@dataclass(frozen=True)
class Subject:
    """A method of a program, and what it was made from."""

    binary: Binary
    method: str
    target: Target
    precision: Precision
    captured: Captured
    lowered_graph: Graph | None
    """What went into the compiler, if known. For a quantized program this is the simulation."""
    integer_io: IntegerIo = field(default_factory=IntegerIo)
    doubtful: Sequence[Setting] = ()
    """Sizes at which an assumption of the lowering is false."""

    @property
    def is_calibrated(self) -> bool:
        """Whether this export set ranges from the data."""
        return bool(self.lowered_graph) and self.precision.needs_calibration and not self.captured.precision
