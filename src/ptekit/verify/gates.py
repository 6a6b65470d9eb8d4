"""What passes the check."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ptekit.errors import CheckError, UsageError
from ptekit.precision import Precision
from ptekit.report import CheckReport
from ptekit.targets.base import Target
from ptekit.verify.compare import Gate

_FLOATS = {
    Precision.FP32: (50.0, torch.float32),
    Precision.TF32: (30.0, torch.float16),  # It has as many digits.
    Precision.FP16: (30.0, torch.float16),
    Precision.BF16: (20.0, torch.bfloat16),
}
CHANNEL_ALLOWANCE_DB = 17
MOST_LOST_SHARE = 0.1
TINY = 1e-5
"""Outputs below this may be nothing but rounding."""
_QUANTIZED_DB = 20.0
_GOLDEN_QUANTIZED_DB = 40.0
_MOST_FAILURES_SHOWN = 4


@dataclass(frozen=True)
class Criteria:
    max_drop: float | None = None
    min_sqnr: float | None = None
    samples: int | None = None

    def __post_init__(self) -> None:
        if self.max_drop is not None and not self.max_drop >= 0:
            raise UsageError(f"--max-drop is {self.max_drop}. Give points of the metric, or percent of perplexity.")
        if self.min_sqnr is not None and not abs(self.min_sqnr) <= 300:
            raise UsageError(f"--min-sqnr is {self.min_sqnr}. Give decibels, from -300 to 300.")
        if self.samples is not None and self.samples < 1:
            raise UsageError(f"--check-samples is {self.samples}. Give at least 1, or pass --no-check.")

    @property
    def points(self) -> float:
        return 1.0 if self.max_drop is None else self.max_drop

    @property
    def percent(self) -> float:
        """The budget for perplexity."""
        return 5.0 if self.max_drop is None else self.max_drop

    def samples_on(self, target: Target) -> int:
        return self.samples or target.check_samples

    def least_db(self, precision: Precision) -> float:
        """Give the SQNR against eager that is asked for."""
        if self.min_sqnr is not None:
            return self.min_sqnr
        return _QUANTIZED_DB if precision.is_quantized else _FLOATS[precision][0]

    def golden_db(self, precision: Precision) -> float:
        """Give the SQNR above which a later check against golden cases asks no more."""
        return _GOLDEN_QUANTIZED_DB if precision.is_quantized else self.least_db(precision)


def float_gate(precision: Precision, criteria: Criteria) -> Gate:
    """The yardstick is what the model loses to float32 rounding. A narrower type may lose more in a quiet channel."""
    coarser_db = 20 * math.log10(torch.finfo(_FLOATS[precision][1]).eps / torch.finfo(torch.float32).eps)
    integer_db = _QUANTIZED_DB if coarser_db else math.inf  # A narrower type flips an argmax between near ties.
    return Gate(
        criteria.least_db(precision), margin_db=12.0, channel_margin_db=18.0 + coarser_db, integer_db=integer_db
    )


def simulation_gate(target: Target) -> Gate:
    """The yardstick is the noise of quantization: one differently rounded step spreads until it is about as large.

    In one token of one input it may spread much further, and the example is called twice.
    """
    margin = target.rounding_margin_db
    return Gate(min_db=target.agreement_db, margin_db=margin, channel_margin_db=margin + 6, floor_db=3.0, stray_calls=2)


def golden_gate(min_db: float) -> Gate:
    """The yardstick is the error that was accepted at export."""
    return Gate(min_db=min_db, margin_db=6.0, channel_margin_db=12.0)


def require_pass(report: CheckReport, outcome: str) -> None:
    if report.failures:
        raise CheckError("\n  ".join([outcome, *report.failures[:_MOST_FAILURES_SHOWN]]), report)
