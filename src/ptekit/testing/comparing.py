"""The Tester's two comparisons: with the exported program, as in the harness, and with the float model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from ptekit.errors import CheckError
from ptekit.nodes import is_dequantize
from ptekit.precision import Precision
from ptekit.targets.base import Target
from ptekit.tensors import Tensors
from ptekit.verify.compare import Meter, Trial, faults
from ptekit.verify.gates import Criteria, float_gate, simulation_gate
from ptekit.verify.judge import against_the_nearer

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


def require_agreement(
    trials: Sequence[Trial],
    floats: Sequence[Trial],
    program: ExportedProgram,
    tolerances: Tolerances,
    target: Target,
    precision: Precision,
) -> None:
    """`trials` expect what `program` gives, and `floats` what the float model gives on the same inputs."""
    names = output_names(trials[0].expected)
    excess = next(filter(None, (tolerances.excess(trial, program, names) for trial in trials)), None)
    if excess is None:
        return
    # 1e-3 is too tight for fp16, or for one step of an integer. There the export's own gates decide.
    if any(map(is_dequantize, program.graph.nodes)):
        nearer = [against_the_nearer(own, trial.expected) for own, trial in zip(floats, trials, strict=True)]
        is_excused = not faults(nearer, names, simulation_gate(target))
    else:
        is_excused = precision is Precision.FP16 and not faults(trials, names, float_gate(precision, Criteria()))
    if tolerances.are_given or not is_excused:
        raise Mismatch(excess)


def require_sqnr(floats: Sequence[Trial], min_sqnr: float | None) -> None:
    names, least_db = output_names(floats[0].expected), Criteria(min_sqnr=min_sqnr).least_db(Precision.INT8)
    meter = Meter(len(names))
    for trial in floats:
        meter.add(trial.expected, trial.actual)
    db, name = min(zip(meter.sqnr_db(), names, strict=True))
    if db < least_db:
        raise Mismatch(
            f"{name} reaches {db:.1f} dB against the float model, and needs {least_db:g}.\n"
            "  Calibrate on samples like the inputs, use a wider precision, or pass a lower min_sqnr."
        )


def output_names(outputs: Tensors) -> list[str]:
    return [f"output {index}" for index in range(len(outputs))]


def _output_step(program: ExportedProgram) -> float:
    scales = (x.args[1] for x in program.graph.output_node().all_input_nodes if is_dequantize(x))
    return max((scale for scale in scales if isinstance(scale, float)), default=0.0)
