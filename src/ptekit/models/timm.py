"""A timm model, with its own data configuration."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import numpy as np
import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import nn

from ptekit.models import Request
from ptekit.models.model import Model
from ptekit.preprocess import ImageRecipe


def load(name: str, request: Request) -> Model:
    place = "local-dir" if Path(name).is_dir() else "hf-hub"
    module = timm.create_model(f"{place}:{name}", pretrained=request.pretrained, exportable=True)
    config = resolve_model_data_config(module)
    recipe = ImageRecipe(
        size=config["input_size"][1:],
        crop_share=config["crop_pct"],
        keeps_aspect=config["crop_mode"] != "squash",
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )
    example = recipe.invent(np.random.default_rng(0), (1, *config["input_size"]))
    return Model(module, example, preprocess=recipe, labels=_labels(module))


def _labels(module: nn.Module) -> list[str] | None:
    config: Any = module.pretrained_cfg
    if names := config.get("label_names"):
        return list(names)
    if subset := infer_imagenet_subset(module):
        info = ImageNetInfo(subset)
        return [info.index_to_description(index) for index in range(info.num_classes())]
    return [str(index) for index in range(cast(int, module.num_classes))] or None
