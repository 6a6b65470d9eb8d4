"""Torchao's observers, which have no public way to be told a range."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver, PerChannelMinMaxObserver


def takes_a_range(observer: Any) -> bool:
    """Tell whether it gives a whole tensor one scale, from the values that it sees."""
    return isinstance(observer, HistogramObserver | MinMaxObserver) and not observer.is_dynamic


def set_range(observer: Any, low: float, high: float) -> None:
    """In place, because the observers of biases refer to it."""
    observer.calculate_qparams = partial(observer._calculate_qparams, torch.tensor(low), torch.tensor(high))


def rounding_error(observer: Any, weight: torch.Tensor) -> torch.Tensor | None:
    """Give what quantization adds to a weight, if its scales are for the whole tensor or for its rows."""
    is_by_row = isinstance(observer, PerChannelMinMaxObserver) and observer.ch_axis == 0
    if not is_by_row and not takes_a_range(observer):
        return None
    scale, zero = (x.reshape(-1, *[1] * (weight.ndim - 1)) for x in observer.calculate_qparams())
    steps = ((weight * (1 / scale)).round() + zero).clamp(observer.quant_min, observer.quant_max)
    return ((steps - zero) * scale - weight).detach()  # type: ignore[no-any-return]
