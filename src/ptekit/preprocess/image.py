"""Resize, crop and normalize, exactly as timm and torchvision do, without their import time."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from ptekit.limits import PIXELS, require_within
from ptekit.preprocess.media import made_up_image, read_image
from ptekit.preprocess.recipe import Medium, Recipe
from ptekit.signature import TensorSpec
from ptekit.tensors import Tensors


class ImageRecipe(Recipe):
    kind: Literal["image"] = "image"
    size: tuple[int, int]
    """The height and width that the model was trained on. A program with other fixed sizes gets those."""
    crop_share: float = 1.0
    """How much of the resized picture the central crop keeps, along each axis."""
    keeps_aspect: bool = True
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def medium(self) -> Medium:
        return "image"

    def prepare(self, item: Any, spec: TensorSpec, *, may_cut: bool = False) -> Tensors:
        height, width = spec.nearest((1, len(self.mean), *self.size))[-2:]
        image = read_image(item).convert("L" if len(self.mean) == 1 else "RGB")
        size = self._resized(image.size, width, height)
        require_within(math.prod(size), PIXELS, "pixels once resized", "the image", "Crop it nearer to a square.")
        image = image.resize(size, Image.Resampling[self.interpolation.upper()])
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        pixels = np.atleast_3d(np.array(image.crop((left, top, left + width, top + height))))
        x = (torch.from_numpy(pixels) / 255 - torch.tensor(self.mean)) / torch.tensor(self.std)
        return (x.permute(2, 0, 1)[None].contiguous(),)

    def _resized(self, own: tuple[int, int], width: int, height: int) -> tuple[int, int]:
        width, height = (math.floor(size / self.crop_share + 1e-9) for size in (width, height))
        if not self.keeps_aspect:
            return width, height
        if own[0] * height <= own[1] * width:
            return width, width * own[1] // own[0]
        return height * own[0] // own[1], height

    def _make_up(self, rng: np.random.Generator, spec: TensorSpec) -> Any:
        return made_up_image(rng)
