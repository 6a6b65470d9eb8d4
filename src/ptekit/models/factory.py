"""`file.py:factory`: the user's own function, which takes no arguments."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.models import Request
from ptekit.models.methods import as_methods
from ptekit.models.model import Model


def load(name: str, request: Request) -> Model | dict[str, Model]:
    file, _, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    path = Path(file).expanduser()
    if not path.is_file():
        raise PtekitError(f"there is no file {file}. Name a Python file and a function in it, as in net.py:build.")
    # As for a script, its neighbours can be imported, now or when the model runs.
    if str(path.resolve().parent) not in sys.path:
        sys.path.insert(0, str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(f"_ptekit_factory_{path.stem}", path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with explained(f"{file} failed to load"):
        spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        nearest = did_you_mean(function, own) if own else ""
        raise PtekitError(f"{file} has no function {function!r}. Name one after a colon. {nearest}")
    with explained(f"{name} failed"):
        made = getattr(module, function)()
    if isinstance(made, dict):
        return as_methods(made, f"{path.name}:{function}")
    if isinstance(made, tuple | list) and len(made) == 2 and callable(made[0]):
        made = Model(*made)
    if isinstance(made, ExportedProgram):
        from ptekit.models.exported import from_program

        made = from_program(made)
    if not isinstance(made, nn.Module | Model):
        raise PtekitError(
            f"{name} returned a {type(made).__name__}. "
            "Return a module, (module, args), a ptekit.Model, an ExportedProgram or a dict of methods."
        )
    return replace(made if isinstance(made, Model) else Model(made), name=f"{path.name}:{function}")
