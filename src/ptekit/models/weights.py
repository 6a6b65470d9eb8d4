"""Load the user's own weights into a model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch

from ptekit.errors import PtekitError, explained
from ptekit.files import PathLike
from ptekit.models.model import Model
from ptekit.tensors import tensors_in
from ptekit.upstream.wrappers import without_wrappers

RANDOM = "random"
_LFS_POINTER = b"version https://git-lfs"
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


def load_weights(model: Model, weights: PathLike) -> Model:
    """Load a state dict or a safetensors file, strictly. `random` keeps what the model was built with."""
    if weights == RANDOM:
        _keep_signal_alive(model)
        return replace(model, notes=(*model.notes, "No trained weights were loaded."))
    path = Path(weights).expanduser()
    if not path.is_file():
        raise PtekitError(f"there is no weights file {path}. Name a state dict or a .safetensors file.")
    with explained(f"cannot read {path}"), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) in (_LFS_POINTER, b""):
            raise PtekitError(f"{path} is empty or a Git LFS pointer. Fetch the weights, as with git lfs pull.")
    with explained(f"the weights in {path} do not load into {model.name}", "Pass a state dict with the same keys."):
        if path.suffix.lower() == ".safetensors":
            state: Any = safetensors.torch.load_file(path)
        else:
            try:
                state = torch.load(path, map_location="cpu", weights_only=True)
            except UnpicklingError as error:
                raise PtekitError(
                    f"{path} holds more than tensors, and reading that could run code.\n"
                    "  Save the model's state_dict() alone, or load the file in your own factory."
                ) from error
        if not isinstance(state, Mapping):
            raise PtekitError(f"{path} holds a {type(state).__name__}. Save the model's state_dict() instead.")
        state = next((state[key] for key in _CHECKPOINT_KEYS if isinstance(state.get(key), Mapping)), state)
        model.module.load_state_dict(_by_own_names(state, model.module.state_dict(keep_vars=True)), strict=True)
    return model


def _by_own_names(state: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint may come from a wrapped model, and may hold a tied weight under only one of its names."""
    if state.keys() == own.keys():
        return state  # It may carry the modules' versions.
    names = {without_wrappers(name): name for name in own}
    renamed = {key if key in own else names.get(without_wrappers(key), key): x for key, x in state.items()}
    by_tensor = {id(own[key]): x for key, x in renamed.items() if key in own}
    return {name: by_tensor[id(x)] for name, x in own.items() if id(x) in by_tensor} | renamed


def _keep_signal_alive(model: Model) -> None:
    """Give untrained batch norms the scale of their input. Without it a deep net's output is near 1e-9, or 1e12."""

    def measure(norm: Any, inputs: Any) -> None:
        norm.running_var.fill_(inputs[0].square().mean().clamp(min=1e-5))

    variances = {part: getattr(part, "running_var", None) for part in model.module.modules()}
    norms = [part for part, x in variances.items() if isinstance(x, torch.Tensor) and bool((x == 1).all())]
    if not norms or not tensors_in((model.args, model.kwargs)):
        return
    with ExitStack() as hooks, explained("the model does not run on its example inputs"), torch.no_grad():
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(measure))
        model.module.eval()(*model.args, **model.kwargs)
