"""Make up inputs that differ from the example but are still valid for the model."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ptekit.preprocess import Recipe
from ptekit.tensors import Tensors, tiled

if TYPE_CHECKING:  # `run` needs none of the tracer, which takes seconds to import.
    from ptekit.capture import Captured


class Daring(Enum):
    """How far made-up inputs stray from the example. A model that rejects one kind may take the next."""

    NEW_VALUES = auto()
    SHUFFLED = auto()
    NEW_FLOATS = auto()
    SAME_VALUES = auto()


def invent_inputs(
    captured: Captured, rng: np.random.Generator, shapes: Sequence[Sequence[int]], daring: Daring = Daring.NEW_VALUES
) -> Tensors:
    if isinstance(captured.model.preprocess, Recipe) and daring in (Daring.NEW_VALUES, Daring.SHUFFLED):
        return captured.signature.convert(captured.model.preprocess.invent(rng, shapes[0]))
    resized = (tiled(x, shape) for x, shape in zip(captured.graph.example, shapes, strict=True))
    return tuple(_vary(x, rng, daring).to(x.dtype) if x.numel() else x for x in resized)


def _vary(x: Tensor, rng: np.random.Generator, daring: Daring) -> Tensor:
    is_float = x.is_floating_point() or x.is_complex()
    if daring is Daring.SAME_VALUES or (daring is Daring.NEW_FLOATS and not is_float):
        return x
    # Infinities and huge values are an additive mask, whose pattern must stay.
    if is_float and not (x.abs() < 1e30).all():
        return x
    if daring is Daring.SHUFFLED:
        return x.flatten()[torch.from_numpy(rng.permutation(x.numel()))].reshape(x.shape)
    if not is_float:
        low, high = int(x.min()), int(x.max())
        # A mask of ones, or ids of zero, would otherwise leave the other value untried.
        return torch.as_tensor(rng.integers(min(low, 0) if low == high else low, max(high, 1), x.shape, endpoint=True))
    noise = torch.as_tensor(rng.standard_normal(x.shape))
    if daring is Daring.NEW_FLOATS:
        return x * (1 - 0.2 * noise.sigmoid())  # Signs and upper bounds hold, as logarithms and probabilities need.
    values = x.real.double()
    return values.mean() + noise * (values.std(correction=0) or values.mean().abs() or 1)
