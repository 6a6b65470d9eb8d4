"""`file.py:factory`: the user's own function, which takes no arguments."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.models import Request
from ptekit.models.methods import as_methods
from ptekit.models.model import Model
from ptekit.models.neighbours import own_modules


def load(name: str, request: Request) -> Model | dict[str, Model]:
    file, _, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    path = Path(file).expanduser()
    if not path.is_file():
        raise PtekitError(f"there is no file {file}. Name a Python file and a function in it, as in net.py:build.")
    folders = path.resolve().parents
    packages = [x.name for x in takewhile(lambda folder: (folder / "__init__.py").exists(), folders)]
    dotted = ".".join([*reversed(packages), f"_ptekit_factory_{path.stem}"])
    with own_modules(path.resolve(), (folders[len(packages)], folders[0]), will_change=not request.pretrained):
        made = _call(file, dotted, function)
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


def _call(file: str, dotted: str, function: str) -> Any:
    spec = importlib.util.spec_from_file_location(dotted, Path(file).expanduser().resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with explained(f"{file} failed to load"), _without_exit(file):
        spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        nearest = did_you_mean(function, own) if own else ""
        raise PtekitError(f"{file} has no function {function!r}. Name one after a colon. {nearest}")
    with explained(f"{file}:{function} failed"), _without_exit(file):
        return getattr(module, function)()


@contextmanager
def _without_exit(file: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise PtekitError(
            f"{file} ended the process, as a script that parses its arguments does.\n"
            "  Put that code under if __name__ == '__main__':"
        ) from error
