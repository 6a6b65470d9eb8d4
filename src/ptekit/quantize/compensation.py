"""Round a layer's weights so that later ones make up for the errors of earlier ones, as in GPTQ."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ptekit.rewrites.editing import along_both_axes, value_of
from ptekit.upstream.torch_internals import named_arguments

MOST_INPUTS = {2: 4608, 4: 4608, 8: 1024}
"""The longest row that is worth it, by the bits of a weight. The largest covariance takes 85 MB."""
_MOST_ROWS = 256
_BLOCK = 64
_DAMPING = 0.01


class Covariance:
    """Of the values that one row of a layer's weight multiplies, for each group of the layer."""

    def __init__(self) -> None:
        self._count = 0
        self._sum: Any = 0
        self._products: Tensor | None = None

    def add(self, layer: fx.Node, x: Tensor, most_inputs: int) -> None:
        if math.prod(value_of(layer.args[1]).shape[1:]) > most_inputs or (rows := _rows(layer, x)) is None:
            return
        rows = rows[:, :: -(-rows.shape[1] // _MOST_ROWS) | 1].float()
        self._count += rows.shape[1]
        self._sum += rows.sum(1, keepdim=True)
        self._products = rows.mT @ rows if self._products is None else self._products.baddbmm_(rows.mT, rows)

    def matrices(self) -> Tensor | None:
        """About the mean, since the bias takes care of that. Correlations shrink by their share of sampling noise."""
        if self._products is None:
            return None
        matrices: Tensor = self._products - self._sum.mT @ self._sum / self._count
        variances = matrices.diagonal(dim1=1, dim2=2).clamp(min=0)
        weights = variances.unsqueeze(1) * variances.unsqueeze(2)
        by_chance = (weights.sum((1, 2)) - variances.square().sum(1)) / self._count
        found = matrices.square().sum((1, 2)) - variances.square().sum(1)
        share = (by_chance / found).nan_to_num(1).clamp(0, 1).reshape(-1, 1, 1)
        return matrices.lerp_(variances.diag_embed(), share)


def _rows(layer: fx.Node, x: Tensor) -> Tensor | None:
    own = named_arguments(layer)
    _, width, *kernel = own["weight"].meta["val"].shape
    if not kernel:
        return x.reshape(1, -1, width)
    if layer.target is not torch.ops.aten.conv2d.default or x.ndim != 4:
        return None
    settings = (along_both_axes(own[name]) for name in ("dilation", "padding", "stride"))
    patches = functional.unfold(x, kernel, *settings)  # type: ignore[arg-type]
    return patches.mT.flatten(0, 1).unflatten(1, (own["groups"], -1)).transpose(0, 1)  # type: ignore[no-any-return]


def compensated(weight: Tensor, covariances: Tensor, to_grid: Callable[[Tensor], Tensor]) -> Tensor:
    """`to_grid` rounds a matrix that has a row for each of the weight's."""
    groups, count, _ = covariances.shape
    columns = weight.detach().float().reshape(groups, -1, count).mT.clone(memory_format=torch.contiguous_format)
    rest = spread_errors(columns, covariances, lambda _, x: to_grid(x.reshape(-1, 1)).reshape(x.shape)).mT
    # It is greedy, so a short row may do better with plain rounding.
    nearest = to_grid(weight.detach().flatten(1)).reshape(rest.shape)
    ours, plain = (row_noise(x - weight.detach().reshape(rest.shape), covariances) for x in (rest, nearest))
    return torch.where((ours < plain).unsqueeze(2), rest, nearest).reshape(weight.shape).to(weight.dtype)


def spread_errors(columns: Tensor, covariances: Tensor, to_grid: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Round `columns` [groups, inputs, rows] in place, one input after another. `to_grid` is told which."""
    count = columns.shape[1]
    level = covariances.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-20).reshape(-1, 1, 1)
    # The upper Cholesky factor of an inverse is the inverse of a factor taken from the far end.
    factor = torch.linalg.cholesky((covariances / level + _DAMPING * torch.eye(count)).flip(1, 2)).flip(1, 2)
    spread = torch.linalg.solve_triangular(factor, torch.eye(count), upper=True)
    shares = (spread / spread.diagonal(dim1=1, dim2=2).unsqueeze(2)).mT.contiguous()
    for start in range(0, count, _BLOCK):
        block = columns[:, start : (end := min(start + _BLOCK, count))]
        errors = torch.empty_like(block)
        for done, column in enumerate(range(start, end)):
            own = block[:, done : done + 1].baddbmm_(shares[:, column, None, start:column], errors[:, :done], alpha=-1)
            rounded = to_grid(column, own[:, 0])
            torch.sub(own[:, 0], rounded, out=errors[:, done])
            block[:, done] = rounded
        columns[:, end:].baddbmm_(shares[:, end:, start:end], errors, alpha=-1)
    return columns


def row_noise(errors: Tensor, covariances: Tensor) -> Tensor:
    """Both are by group."""
    return (errors @ covariances * errors).sum(2)
