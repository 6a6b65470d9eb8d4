"""Torchao's observers, which have no public way to be told a range."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver

_PER_CHANNEL = (torch.per_channel_symmetric, torch.per_channel_affine)


def takes_a_range(observer: Any) -> bool:
    """Tell whether it gives a whole tensor one scale, from the values that it sees."""
    return isinstance(observer, HistogramObserver | MinMaxObserver) and not observer.is_dynamic


def set_range(observer: Any, low: float, high: float) -> None:
    """In place, because the observers of biases refer to it."""
    observer.calculate_qparams = partial(observer._calculate_qparams, torch.tensor(low), torch.tensor(high))


def weight_grid(observer: Any) -> Callable[[Tensor], Tensor] | None:
    """Give a function that rounds a weight as the observer will, if its scales are for the whole or for its rows."""
    is_by_row = observer.qscheme in _PER_CHANNEL and observer.ch_axis == 0 if hasattr(observer, "ch_axis") else False
    if not is_by_row and not takes_a_range(observer):
        return None
    scale, zero = (x.reshape(-1, 1) for x in observer.calculate_qparams())

    def to_grid(weight: Tensor) -> Tensor:
        steps = ((weight.flatten(1) * (1 / scale)).round() + zero).clamp(observer.quant_min, observer.quant_max)
        return ((steps - zero) * scale).reshape(weight.shape)  # type: ignore[no-any-return]

    return to_grid
