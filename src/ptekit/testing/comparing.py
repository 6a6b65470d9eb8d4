"""The Tester's two comparisons: with the exported program, as in the harness, and with the float model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from ptekit.errors import CheckError
from ptekit.nodes import is_dequantize
from ptekit.verify.compare import Meter, Trial

DEFAULT_TOLERANCE = 1e-3


class Mismatch(CheckError, AssertionError):
    """Outputs differ. The harness asserts that they do not, so tests may expect either class."""


@dataclass(frozen=True)
class Tolerances:
    atol: float | None
    rtol: float | None
    qtol: float | None

    @property
    def are_given(self) -> bool:
        return (self.atol, self.rtol, self.qtol) != (None, None, None)

    def excess(self, trial: Trial, program: ExportedProgram, names: Sequence[str]) -> str | None:
        """Describe the first output that is out of tolerance. `qtol` counts steps of a quantized output."""
        atol, rtol = (DEFAULT_TOLERANCE if x is None else x for x in (self.atol, self.rtol))
        atol += (self.qtol or 0) * _output_step(program)
        for name, expected, actual in zip(names, trial.expected, trial.actual, strict=True):
            try:
                torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)
            except AssertionError as error:
                return f"{name} differs from the exported program's on {trial.name}. {error}"
        return None


def shortfall(trials: Sequence[Trial], names: Sequence[str], least_db: float) -> str | None:
    meter = Meter(len(names))
    for trial in trials:
        meter.add(trial.expected, trial.actual)
    db, name = min(zip(meter.sqnr_db(), names, strict=True))
    if db >= least_db:
        return None
    return (
        f"{name} reaches {db:.1f} dB against the float model, and needs {least_db:g}.\n"
        "  Calibrate on samples like the inputs, use a wider precision, or pass a lower min_sqnr."
    )


def _output_step(program: ExportedProgram) -> float:
    scales = (x.args[1] for x in program.graph.output_node().all_input_nodes if is_dequantize(x))
    return max((scale for scale in scales if isinstance(scale, float)), default=0.0)
