"""Load the user's own weights into a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from ptekit.errors import PtekitError, explained
from ptekit.files import PathLike
from ptekit.models.model import Model

RANDOM = "random"
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


def load_weights(model: Model, weights: PathLike) -> Model:
    """Load a state dict or a safetensors file, strictly. `random` keeps what the model was built with."""
    if weights == RANDOM:
        return replace(model, notes=(*model.notes, "No trained weights were loaded."))
    path = Path(weights).expanduser()
    with explained(f"the weights in {path} do not load into {model.name}", "Pass a state dict with the same keys."):
        if path.suffix.lower() == ".safetensors":
            safetensors.torch.load_model(model.module, path, strict=True)  # It knows that tied weights are saved once.
            return model
        state = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(state, Mapping):
            raise PtekitError(f"{path} holds a {type(state).__name__}. Save the model's state_dict() instead.")
        state = next((state[key] for key in _CHECKPOINT_KEYS if isinstance(state.get(key), Mapping)), state)
        model.module.load_state_dict(state, strict=True)
    return model
