"""`file.py:factory`: the user's own function, which takes no arguments."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.models import Request
from ptekit.models.methods import as_methods
from ptekit.models.model import Model

_folders: set[Path] = set()
"""Those that were put on the path for a factory."""


def load(name: str, request: Request) -> Model | dict[str, Model]:
    file, _, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    path = Path(file).expanduser()
    if not path.is_file():
        raise PtekitError(f"there is no file {file}. Name a Python file and a function in it, as in net.py:build.")
    folders = path.resolve().parents
    packages = [x.name for x in takewhile(lambda folder: (folder / "__init__.py").exists(), folders)]
    for folder in (folders[len(packages)], folders[0]):
        _import_first_from(folder)
    dotted = ".".join([*reversed(packages), f"_ptekit_factory_{path.stem}"])
    spec = importlib.util.spec_from_file_location(dotted, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with explained(f"{file} failed to load"), _without_exit(file):
        spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        nearest = did_you_mean(function, own) if own else ""
        raise PtekitError(f"{file} has no function {function!r}. Name one after a colon. {nearest}")
    with explained(f"{name} failed"), _without_exit(file):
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


def _import_first_from(folder: Path) -> None:
    """As for a script, a factory's neighbours can be imported. Another project's `model.py` must not stand in."""
    for name in {name.partition(".")[0] for name in sys.modules}:
        if (folder / f"{name}.py").exists() or (folder / name).is_dir():
            family = [key for key in sys.modules if key.partition(".")[0] == name]
            files = [Path(file) for key in family if (file := getattr(sys.modules[key], "__file__", None))]
            others = [other / own for other in _folders - {folder} for own in (name, f"{name}.py")]
            for key in family if any(file.is_relative_to(other) for file in files for other in others) else ():
                del sys.modules[key]
    if folder in _folders or str(folder) not in sys.path:
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        _folders.add(folder)


@contextmanager
def _without_exit(file: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise PtekitError(
            f"{file} ended the process, as a script that parses its arguments does.\n"
            "  Put that code under if __name__ == '__main__':"
        ) from error
