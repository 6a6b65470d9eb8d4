"""From whatever the user names to a `Model`. Each source has a file, which loads only when it is needed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike
from ptekit.language.eager import LanguageModel
from ptekit.models.methods import as_methods
from ptekit.models.model import Model
from ptekit.models.shapes import with_shapes
from ptekit.models.weights import RANDOM, load_weights
from ptekit.preflight import source_of
from ptekit.preprocess import Recipe
from ptekit.signature import TensorSpec
from ptekit.upstream.wrappers import unwrapped

ModelSource = nn.Module | ExportedProgram | Model | PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """What a source needs to know about the export."""

    pretrained: bool
    """False if the weights will be replaced, so that none need be fetched."""
    dynamic: bool
    """Whether the target can take dynamic shapes."""
    generates: bool = False
    """Whether a model that writes text is to get a cache, rather than be exported as one pass."""
    context: int | None = None


def load_methods(
    source: ModelSource,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    shapes: Sequence[TensorSpec] = (),
    *,
    weights: PathLike | None = None,
    dynamic: bool = True,
    generates: bool = False,
    context: int | None = None,
) -> dict[str, Model]:
    """Give a model for each method of the program. Most sources have only `forward`."""
    has_inputs = bool(shapes) or any(given is not None for given in (args, kwargs, dynamic_shapes))
    loaded = load_model(
        source, weights=weights, dynamic=dynamic, generates=generates and not has_inputs, context=context
    )
    if isinstance(loaded, dict) and language_of(loaded.values()):
        return loaded
    if context is not None:
        raise UsageError(
            "--context is for a model that writes text and gets a cache, which this export does not.\n"
            "  That needs a transformers model, no --shape or args, and a precision that docs/language.md lists."
        )
    if isinstance(loaded, Model):
        return {FORWARD: with_shapes(with_inputs(loaded, args, kwargs, dynamic_shapes), shapes)}
    if has_inputs or weights is not None:
        raise UsageError(
            "with a dict of methods, each brings its own inputs and weights, as in ptekit.Model(module, args).\n"
            "  Leave out args, kwargs, dynamic_shapes, --shape and --weights."
        )
    return loaded


def language_of(methods: Iterable[Model]) -> LanguageModel | None:
    return next(iter(methods)).language


def load_model(
    source: ModelSource,
    *,
    weights: PathLike | None = None,
    dynamic: bool = True,
    generates: bool = False,
    context: int | None = None,
) -> Model | dict[str, Model]:
    request = Request(weights is None, dynamic, generates, context)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if weights == RANDOM:
            torch.manual_seed(0)  # So that a later check builds the same model.
        loader = import_module(f"ptekit.models.{source_of(name)}")
        model: Model | dict[str, Model] = loader.load(name, request)
        if weights is not None and isinstance(model, dict) and language_of(model.values()):
            return model | {FORWARD: load_weights(model[FORWARD], weights)}  # The methods have one module.
        return load_weights(model, weights) if weights is not None and isinstance(model, Model) else model
    if weights is not None:
        raise PtekitError("weights= is for a model given by name. Load them into your module yourself.")
    source = unwrapped(source)
    if isinstance(source, Mapping):
        return as_methods(source)
    if isinstance(source, ExportedProgram):
        from ptekit.models.exported import from_program

        return from_program(source)
    if not isinstance(source, nn.Module | Model | MethodType):
        raise PtekitError(f"cannot export a {type(source).__name__}. Pass an nn.Module, an ExportedProgram or a name.")
    if generates and hasattr(source, "can_generate") and source.can_generate():  # type: ignore[operator]
        return import_module("ptekit.models.transformers").from_module(source, request)  # type: ignore[no-any-return]
    return source if isinstance(source, Model) else Model(source)


def with_inputs(model: Model, args: Any, kwargs: dict[str, Any] | None, dynamic_shapes: Any) -> Model:
    """Put the caller's example inputs and dynamic shapes in place of the model's own."""
    if args is None and kwargs is None:
        return model if dynamic_shapes is None else replace(model, dynamic_shapes=dynamic_shapes)
    named = {} if kwargs is None else kwargs
    # These may be the caller's own data, which never travels inside a .pte.
    changed = replace(model, args=args, kwargs=named, dynamic_shapes=dynamic_shapes, shares_example=False)
    # A recipe makes the model's own inputs, in their order.
    if isinstance(model.preprocess, Recipe) and list(changed.named_leaves()) != list(model.named_leaves()):
        return replace(changed, preprocess=None)
    return changed
