"""A transformers image processor or audio feature extractor, rebuilt from its configuration."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ptekit.errors import PtekitError, explained
from ptekit.preprocess.media import (
    Waveform,
    as_waveform,
    made_up_audio,
    made_up_image,
    quietest_moment,
    read_audio,
    read_image,
)
from ptekit.preprocess.recipe import Medium, Recipe
from ptekit.signature import TensorSpec
from ptekit.tensors import Tensors

EXAMPLE_SECONDS = 5


class ProcessorRecipe(Recipe):
    kind: Literal["transformers"] = "transformers"
    class_name: str
    config: dict[str, Any]
    input_name: str

    @property
    def medium(self) -> Medium:
        return "audio" if "sampling_rate" in self.config else "image"

    @cached_property
    def _processor(self) -> Any:
        import transformers

        # The name may come from a stranger's file, so it can select nothing but a processor that transformers ships.
        bases = transformers.ImageProcessingMixin, transformers.FeatureExtractionMixin
        kind = getattr(transformers, self.class_name, None)
        if not isinstance(kind, type) or not issubclass(kind, bases):
            raise PtekitError(f"transformers has no processor named {self.class_name!r}. Pass tensors instead.")
        with explained(f"cannot set up {self.class_name}"):
            return cast(Any, kind).from_dict(dict(self.config))

    def example(self, rng: np.random.Generator) -> Tensor:
        """Make up an input in the shape that the processor itself chooses."""
        return self._process(self._make_up(rng, None))

    def prepare(self, item: Any, spec: TensorSpec, *, may_cut: bool = False) -> Tensors:
        if self.medium == "image":
            x = self._process(read_image(item))
            size = spec.nearest(x.shape)[-2:]
            return (x if x.shape[-2:] == size else functional.interpolate(x, size, mode="bilinear", antialias=True),)
        waveform = item if isinstance(item, np.ndarray) else read_audio(item, self.config["sampling_rate"])
        x = self._process(waveform)
        shape = (1, *spec.nearest(x.shape)[1:])
        excess = [own - wanted for own, wanted in zip(x.shape, shape, strict=True)]
        if not may_cut and (max(excess) > 0 or len(waveform) > getattr(self._processor, "n_samples", len(waveform))):
            raise PtekitError(f"{item} is longer than the program takes ({spec}). Split the recording.")
        return (functional.pad(x, [amount for extra in reversed(excess) for amount in (0, -extra)]),)

    def longest(self, spec: TensorSpec) -> int:
        """Give the most samples of sound that one call takes."""
        return spec.sizes_at(1)[1] if len(spec.shape) == 2 else int(getattr(self._processor, "n_samples", 1 << 62))

    def windows(self, item: Any, spec: TensorSpec) -> Iterator[Waveform]:
        """Cut a recording into parts that fit, at quiet moments. An array is at the model's own rate."""
        rate, longest = self.config["sampling_rate"], self.longest(spec)
        waveform = read_audio(item, rate) if isinstance(item, str | os.PathLike) else as_waveform(item)
        if not len(waveform) or not np.isfinite(waveform).all():
            raise PtekitError("the recording is empty, or holds NaN. Record or convert it again.")
        while len(waveform) > longest:
            end = quietest_moment(waveform[:longest], rate)
            yield waveform[:end]
            waveform = waveform[end:]
        yield waveform

    def _process(self, item: Any) -> Tensor:
        rate = {"sampling_rate": self.config["sampling_rate"]} if self.medium == "audio" else {}
        with explained(f"{self.class_name} cannot process the input"):
            return torch.as_tensor(self._processor(item, return_tensors="pt", **rate)[self.input_name]).float()

    def _make_up(self, rng: np.random.Generator, spec: TensorSpec | None) -> Any:
        if self.medium == "image":
            return made_up_image(rng)
        rate = self.config["sampling_rate"]
        is_raw_waveform = spec is not None and len(spec.shape) == 2
        return made_up_audio(rng, spec.sizes_at(1)[1] if spec and is_raw_waveform else EXAMPLE_SECONDS * rate, rate)
