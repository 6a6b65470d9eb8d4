"""Take example inputs as people pass them: as NumPy arrays, or in another width of float than the model's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ShapesCollection

from ptekit.capture.flat import FlatModule
from ptekit.isolation import running
from ptekit.models.model import Model
from ptekit.preprocess import ImageRecipe
from ptekit.tensors import tensors_in, with_leaves


def with_usable_example(model: Model) -> Model:
    """An example that the model takes as it is stays so, since it says what the file takes."""
    weights = (*model.module.parameters(), *model.module.buffers())
    own = next((x.dtype for x in weights if x.is_floating_point()), None)

    def is_doubtful(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray):
            return leaf.dtype.kind in "biuf"
        return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and own not in (None, leaf.dtype)

    def converted(leaf: Any) -> torch.Tensor:
        x = torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf
        return x.to(own or torch.float32) if x.is_floating_point() else x

    given = model.args, model.kwargs
    args, kwargs = usable = with_leaves(given, converted, is_doubtful)
    # A collection knows its tensors by identity.
    if usable is given or isinstance(model.dynamic_shapes, ShapesCollection) or (tensors_in(given) and _runs(model)):
        return model
    changed = replace(model, args=args, kwargs=kwargs)
    if not _runs(changed):
        return model if tensors_in(given) else changed
    note = "The example was converted to tensors of the model's own dtype, and the file takes those."
    return replace(changed, notes=(*model.notes, note))


def with_fitting_recipe(model: Model) -> Model:
    """A recipe that makes other tensors than the example would make no valid input, for the check or for `run`."""
    if not isinstance(recipe := model.preprocess, ImageRecipe):
        return model
    shape = tuple(tensors_in((model.args, model.kwargs))[0].shape)
    if len(shape) == 4 and shape[1] == (3 if len(recipe.mean) != 1 else 1):
        return model
    note = f"The image recipe does not make inputs of shape {list(shape)}, so it is not in the file. Check its mean."
    return replace(model, preprocess=None, notes=(*model.notes, note))


def _runs(model: Model) -> bool:
    try:
        with running(FlatModule(model), copy_weights=True) as eager:
            eager(tensors_in((model.args, model.kwargs)))
    except Exception:
        return False
    return True
