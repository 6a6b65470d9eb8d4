"""What every kind of preprocessing offers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from ptekit.schema import Schema
from ptekit.signature import TensorSpec
from ptekit.tensors import Tensors, tiled

Medium = Literal["image", "audio", "text"]


class Recipe(Schema):
    @property
    @abstractmethod
    def medium(self) -> Medium: ...

    @abstractmethod
    def prepare(self, item: Any, spec: TensorSpec, *, may_cut: bool = False) -> Tensors:
        """Turn a file, a picture or a text into the model's inputs, as a batch of one.

        `spec` describes the first input. An item that is too long for it is refused, unless `may_cut`.
        """

    @abstractmethod
    def _make_up(self, rng: np.random.Generator, spec: TensorSpec) -> Any:
        """Make up an item that resembles real ones more than noise does."""

    def invent(self, rng: np.random.Generator, shape: Sequence[int]) -> Tensors:
        """Make up a batch of inputs whose first has this shape."""
        spec = TensorSpec(name="input", dtype="float32", shape=tuple(shape))
        rows = [self.prepare(self._make_up(rng, spec), spec, may_cut=True) for _ in range(min(shape[0], 4))]
        batches = [torch.cat(column) for column in zip(*rows, strict=True)]
        return tuple(tiled(x, (shape[0], *x.shape[1:])) for x in batches)
