"""Inverses, determinants and factors of small matrices, such as a camera's, unrolled a column at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

MOST_COLUMNS = 16


def _is_small(a: Tensor) -> bool:
    return isinstance(a.shape[-1], int) and 0 < a.shape[-1] <= MOST_COLUMNS and a.is_floating_point()


def _eliminated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with row pivoting. Give the solution of `a @ x = b`, and the determinant of `a`."""
    size = a.shape[-1]
    rows, numbers, determinant = torch.cat([a, b], -1), torch.arange(size).unsqueeze(1), a.new_ones(a.shape[:-2])
    for step in range(size):
        best = rows[..., step:, step : step + 1].abs().argmax(-2, keepdim=True) + step
        pivot_row = rows.gather(-2, best.expand(*best.shape[:-1], rows.shape[-1]))
        pivot = pivot_row[..., step : step + 1]
        determinant = determinant * torch.where(best == step, pivot, -pivot)[..., 0, 0]
        pivot_row = pivot_row / pivot.masked_fill(pivot == 0, 1)
        rows = torch.where(numbers == best, rows[..., step : step + 1, :], rows)
        rows = torch.where(numbers == step, pivot_row, rows - rows[..., step : step + 1] * pivot_row)
    return rows[..., size:], determinant


def inverse(a: Tensor) -> Any:
    return _eliminated(a, torch.eye(a.shape[-1], dtype=a.dtype).expand(a.shape))[0] if _is_small(a) else NotImplemented


def determinant(a: Tensor) -> Any:
    return _eliminated(a, a[..., :1])[1] if _is_small(a) else NotImplemented


def solve(A: Tensor, B: Tensor, left: bool) -> Any:
    if not _is_small(A) or not left:
        return NotImplemented
    is_vector = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    columns = B.unsqueeze(-1) if is_vector else B
    batch = torch.broadcast_shapes(A.shape[:-2], columns.shape[:-2])
    solution, _ = _eliminated(A.expand(*batch, -1, -1), columns.expand(*batch, -1, -1))
    return solution.squeeze(-1) if is_vector else solution


def cholesky(x: Tensor, upper: bool) -> Any:
    if not _is_small(x):
        return NotImplemented
    rest, numbers, columns = x.mT if upper else x, torch.arange(x.shape[-1]), []
    for step in range(x.shape[-1]):
        column = (rest[..., step] / rest[..., step, step : step + 1].sqrt()).masked_fill(numbers < step, 0)
        rest = rest - column.unsqueeze(-1) * column.unsqueeze(-2)
        columns.append(column)
    return torch.stack(columns, -2 if upper else -1)


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.inverse.default: lambda x: inverse(x),
    aten.linalg_inv.default: lambda A: inverse(A),
    aten.det.default: lambda x: determinant(x),
    aten.linalg_det.default: lambda A: determinant(A),
    aten.linalg_solve.default: solve,
    aten.linalg_cholesky.default: cholesky,
}
