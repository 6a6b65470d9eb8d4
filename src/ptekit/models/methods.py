"""A program with several methods, given as a dict from their names to models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from ptekit.errors import PtekitError
from ptekit.models.model import Model


def as_methods(entries: Mapping[Any, Any], name: str = "") -> dict[str, Model]:
    """All take the same name: `name`, or else that of the first."""
    if not entries:
        raise PtekitError("the dict of methods is empty. Give one such as {'encode': (model.encode, args)}.")
    if all(isinstance(entry, Tensor) for entry in entries.values()):
        raise PtekitError("this is a state dict. Load it into its module, and export that.")
    methods = {_checked_name(key): _as_model(key, entry) for key, entry in entries.items()}
    name = name or next(iter(methods.values())).name
    return {key: replace(model, name=name) for key, model in methods.items()}


def _checked_name(key: Any) -> str:
    if not (isinstance(key, str) and key.isascii() and key.isidentifier()) or key.startswith("ptekit_"):
        raise PtekitError(f"{key!r} cannot name a method. Use an ASCII identifier that does not begin with ptekit_.")
    return key


def _as_model(key: str, entry: Any) -> Model:
    if isinstance(entry, ExportedProgram):
        from ptekit.models.exported import from_program

        return from_program(entry)
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return Model(entry[0], entry[1], shares_example=False)  # They may be the caller's own data.
    if not isinstance(entry, Model):
        raise PtekitError(
            f"the method {key} is a {type(entry).__name__}. Give (module, args), a ptekit.Model or an ExportedProgram."
        )
    return entry
