"""Round a matrix to 8 bits with a scale for each row, or to 4 bits with one for each group of a row."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ptekit.quantize.compensation import spread_errors

GROUP = 32
# Clipping the largest value of a group often serves the other 31 better.
_REACHES = (1.0, 0.95, 0.9, 0.85, 0.8)
_CACHED_ELEMENTS = 1 << 16
_LEAST_SCALE = 2.0**-40


@dataclass(frozen=True)
class Rounded:
    steps: Tensor
    scales: Tensor
    """With a column for each group."""
    bits: int
    factors: Tensor | None = None
    """What the inputs are to be multiplied by, if the columns were divided by it before rounding."""

    def values(self) -> Tensor:
        return (self.steps.reshape(*self.scales.shape, -1) * self.scales[..., None]).flatten(1)


def in_8_bits(weight: Tensor) -> Rounded:
    scales = (weight.abs().amax(1, keepdim=True) / 127).clamp(min=max(_LEAST_SCALE, torch.finfo(weight.dtype).tiny))
    return Rounded((weight / scales).round_().to(torch.int8), scales, 8)


def in_4_bits(weight: Tensor, products: Tensor | None = None) -> Rounded:
    """With the mean `products` of the inputs, the loudest are rounded first and the others make up for that."""
    loudness = torch.ones(weight.shape[1]) if products is None else products.diagonal()
    rows = max(_CACHED_ELEMENTS // weight.shape[1], 1)
    scales = torch.cat([_group_scales(part, loudness) for part in weight.split(rows)])
    if products is None:
        steps = _steps(weight.unflatten(1, (-1, GROUP)), scales[..., None]).flatten(1)
        return Rounded(steps.to(torch.int8), scales, 4)
    order = loudness.argsort(descending=True, stable=True)
    by_group, groups = scales.T.contiguous(), (order // GROUP).tolist()
    steps = torch.empty(weight.T.shape, dtype=torch.int8)
    places = order.tolist()

    def to_grid(column: int, values: Tensor) -> Tensor:
        steps[places[column]] = own = _steps(values[0], scale := by_group[groups[column]])
        return own.mul_(scale)

    spread_errors(weight.T[order][None], products[order][:, order][None], to_grid)
    return Rounded(steps.T.contiguous(), scales, 4)


def _steps(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).round_().clamp_(-8, 7)


def _group_scales(weight: Tensor, loudness: Tensor) -> Tensor:
    """They are positive bfloat16 numbers, since XNNPACK stores them so."""
    groups = weight.unflatten(1, (-1, GROUP))
    widest = torch.maximum(groups.amax(2) / 7, groups.amin(2) / -8).clamp(min=_LEAST_SCALE)
    scales = (widest * torch.tensor(_REACHES)[:, None, None]).bfloat16().float()[..., None]
    errors = _steps(groups, scales).mul_(scales).sub_(groups).square_().mul_(loudness.reshape(-1, GROUP)).sum(3)
    return scales[..., 0].gather(0, errors.min(0, keepdim=True).indices)[0]
