"""`torchvision:NAME`, with its default weights."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from torchvision import models

from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.models import Request
from ptekit.models.model import Model
from ptekit.preprocess import ImageRecipe


def names() -> list[str]:
    return [f"torchvision:{name}" for name in models.list_models()]


def load(name: str, request: Request) -> Model:
    key = name.removeprefix("torchvision:").lower()
    if key not in models.list_models():
        raise PtekitError(f"unknown model {name!r}. {did_you_mean(name, names())}")
    weights = getattr(models.get_model_weights(key), "DEFAULT", None)
    options: dict[str, Any] = {"weights": weights if request.pretrained else None}
    if "weights_backbone" in inspect.signature(models.get_model_builder(key)).parameters:
        options["weights_backbone"] = None  # It would be downloaded, only to be replaced.
    with explained(
        f"cannot build {name}", "If its weights cannot be downloaded, pass --weights FILE or --weights random."
    ):
        module = models.get_model(key, **options)
    labels = weights and weights.meta.get("categories")
    recipe = weights and _recipe(weights.transforms())
    if recipe is None:
        return Model(module, labels=labels, name=name)
    example = recipe.invent(np.random.default_rng(0), (1, 3, *recipe.size))
    return Model(module, example, preprocess=recipe, labels=labels, name=name)


def _recipe(preset: Any) -> ImageRecipe | None:
    """Read the presets for classification and segmentation. Detection, video and optical flow take other inputs."""
    if len(getattr(preset, "resize_size", None) or ()) != 1 or len(getattr(preset, "crop_size", [0])) != 1:
        return None
    size = getattr(preset, "crop_size", preset.resize_size)[0]
    return ImageRecipe(
        size=(size, size),
        crop_share=size / preset.resize_size[0],
        keeps_aspect=hasattr(preset, "crop_size"),  # A segmentation must cover the whole picture.
        interpolation=preset.interpolation.value,
        mean=preset.mean,
        std=preset.std,
    )
