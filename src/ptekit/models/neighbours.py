"""Give each factory its own modules, as a script has: another project's `model.py` must not stand in."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass
class _Imports:
    """What factories have left. It stays until the next one loads, since a model may import as it runs."""

    file: Path | None = None
    is_spoilt: bool = False
    folders: dict[Path, frozenset[str]] = field(default_factory=dict)
    """Each with the modules that were there before, which are the caller's."""
    path_entries: set[str] = field(default_factory=set)


_left = _Imports()


@contextmanager
def own_modules(file: Path, folders: Sequence[Path], *, will_change: bool) -> Iterator[None]:
    """`will_change` says that the model gets other weights, which a module that holds it would pass on."""
    if _left.is_spoilt or file != _left.file:
        _forget(_left.folders.keys() - (() if _left.is_spoilt else folders))
    _left.file, _left.is_spoilt = file, will_change
    shadowed = {
        name
        for name, home in _homes().items()
        if home not in folders and any(_holds(folder, name) for folder in folders)
    }
    hidden, path, modules = _removed(shadowed), list(sys.path), frozenset(sys.modules)
    for folder in (x for x in map(str, folders) if x not in path or not _is_installed(x)):
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    try:
        yield
    finally:
        added = {entry for entry in sys.path if entry not in path and not _is_installed(os.path.abspath(entry))}
        _left.path_entries |= added
        _left.folders = dict.fromkeys((*folders, *(Path(x).resolve() for x in added)), modules) | _left.folders
        _removed(shadowed)
        sys.modules.update(hidden)


def _forget(folders: set[Path]) -> None:
    _removed({name for name, home in _homes().items() if home in folders and name not in _left.folders[home]})
    entries = {entry for entry in _left.path_entries if Path(entry).resolve() in folders}
    sys.path[:] = [entry for entry in sys.path if entry not in entries]
    _left.path_entries -= entries
    for folder in folders:
        del _left.folders[folder]


def _homes() -> dict[str, Path]:
    """Give the folder that each of the user's top-level modules and packages was imported from."""
    homes = {}
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if (
            top not in ("__main__", "ptekit")
            and isinstance(file, str)
            and os.path.isabs(file)
            and not _is_installed(file)
        ):
            levels = name.count(".") + 1 + file.endswith("__init__.py")
            homes[top] = Path(*Path(file).parts[:-levels]).resolve()
    return homes


def _is_installed(path: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.split(os.sep))) or path.startswith(_STANDARD_LIBRARY)


def _holds(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").exists() or any((folder / name).glob("*.py"))


def _removed(tops: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}
