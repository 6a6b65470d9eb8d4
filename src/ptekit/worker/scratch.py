"""A worker's temporary files lie in one folder, which its parent removes: a killed process cleans up nothing."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from pathlib import Path

VARIABLE = "PTEKIT_WORKER_FOLDER"


def new_place() -> str:
    """Only a name. The folder is made if it is ever needed."""
    return os.path.join(tempfile.gettempdir(), f"ptekit-{uuid.uuid4().hex}")


def make_folder() -> Path:
    """Make an empty folder: within the worker's own, if this is a worker."""
    if place := os.environ.get(VARIABLE):
        os.makedirs(place, mode=0o700, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=place))


def remove(folder: str | Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
