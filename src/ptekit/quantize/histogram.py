"""Where a tensor's values lie and how much the outputs depend on them, and from that the best range for it."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

# A bin is the top 14 bits of a float32, so no range has to be known beforehand, and each spans 3% of its value.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)
_MOST_READ = 1 << 16
_STRIDES = (1, 3, 5, 11, 13, 17, 23, 31, 43, 61, 89, 127, 251, 509, 1021)
# Clipping errs one way every time, where rounding errors cancel, and unseen data reaches further than the samples.
_CLIPPING_WEIGHT = 8.0
# No gradient shows what a comparison or a rounding makes of a value, so none counts for nothing.
_LEAST_SHARE = 1e-8
_ENOUGH_VALUES = 4096
_SHRINKAGES = 2 ** -torch.arange(0, 8, 1 / 8, dtype=torch.float64)


class Histogram:
    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self._counts, self._weights = torch.zeros(_BINS), torch.zeros(_BINS)
        self._calls = 0

    def add(self, x: Tensor, gradient: Tensor | None) -> None:
        """A large tensor is read at a stride, from another start each time."""
        low, high = x.aminmax()
        if not (low.isfinite() and high.isfinite()):
            low, high = x.nan_to_num(0, 0, 0).aminmax()
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
        stride = next((n for n in _STRIDES if x.numel() <= n * _MOST_READ), _STRIDES[-1])
        part = slice(self._calls % stride, None, stride)
        bins = (x.flatten()[part].float().contiguous().view(torch.int32) >> _DROPPED_BITS) & (_BINS - 1)
        self._counts += stride * bins.bincount(minlength=_BINS)
        if gradient is not None:
            self._weights += stride * bins.bincount(gradient.flatten()[part].float().square().nan_to_num(0, 0), _BINS)
        self._calls += 1

    def best_range(self, levels: int, is_symmetric: bool) -> tuple[float, float]:
        """Weigh the rounding of what lies inside against the clipping of what does not."""
        reach = max(-self.low, self.high, 0)
        ends = (reach, reach) if is_symmetric else (max(-self.low, 0), max(self.high, 0))
        below, above = (end * _SHRINKAGES for end in ends)
        costs = self._cost(below[:, None], above[None], (below[:, None] + above) / (levels - 1))
        if is_symmetric:
            low = high = int(costs.diagonal().argmin())
        else:
            low, high = divmod(int(costs.argmin()), len(above))
        return -float(below[low]) * (1 if low else self.room), float(above[high]) * (1 if high else self.room)

    @property
    def room(self) -> float:
        """The extremes of a few values fall short of new data's, as the root of the logarithm of their number."""
        return math.sqrt(max(math.log(_ENOUGH_VALUES) / math.log(float(self._counts.sum()) + 2), 1))

    def noise(self, low: float, high: float, step: float) -> float:
        """Estimate the squared error that such a quantizer adds to the outputs of one call."""
        if not self._weights.any():
            return 0.0
        return float(self._cost(*torch.tensor([-low, high, step], dtype=torch.float64))) / self._calls

    def _cost(self, below: Tensor, above: Tensor, step: Tensor) -> Tensor:
        negative, positive = self._sides
        (kept_below, clipped_below), (kept_above, clipped_above) = negative.at(below), positive.at(above)
        return (kept_below + kept_above) * step.square() / 12 + _CLIPPING_WEIGHT * (clipped_below + clipped_above)

    @cached_property
    def _sides(self) -> tuple[_Side, _Side]:
        values = ((torch.arange(_BINS // 2, dtype=torch.int32) << _DROPPED_BITS) | 1 << _DROPPED_BITS - 1).view(
            torch.float32
        )
        counts, weights = self._counts.double(), self._weights.double()
        weights = weights + counts * (_LEAST_SHARE * weights.sum() / counts.sum() or 1)
        positive, negative = (
            _Side(values[is_used].double().clamp(max=max(end, 0)), own_counts[is_used], own_weights[is_used])
            for own_counts, own_weights, end in zip(
                counts.chunk(2), weights.chunk(2), (self.high, -self.low), strict=True
            )
            # Zero is always exact.
            for is_used in [(own_counts > 0) & values.isfinite() & (values > values[0])]
        )
        return negative, positive


class _Side:
    """The values of one sign, by rising magnitude."""

    def __init__(self, values: Tensor, counts: Tensor, weights: Tensor) -> None:
        self._values, self._counts, self._weights = values, counts, weights

    def at(self, limit: Tensor) -> tuple[Tensor, Tensor]:
        """Give the weight of what lies within the limit, and the cost of clipping the rest.

        Where the model saturates, a value has no gradient, but loses all the same if it is clipped to before that
        point. So a clipped value also answers for the slopes of the bins that it is moved across.
        """
        excess = (self._values - limit.unsqueeze(-1)).clamp(min=0)
        moved = excess.diff(prepend=excess.new_zeros(*excess.shape[:-1], 1))
        path = (moved * (self._weights / self._counts).sqrt()).cumsum(-1)
        clipped = torch.maximum(self._counts * path.square(), self._weights * excess.square())
        return (self._weights * (excess == 0)).sum(-1), clipped.sum(-1)
