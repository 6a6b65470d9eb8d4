"""A worker's temporary files lie in one folder, which its parent removes: a killed process cleans up nothing."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from pathlib import Path

VARIABLE = "PTEKIT_WORKER_FOLDER"


def new_place() -> str:
    """Only a name. The worker makes the folder."""
    return os.path.join(tempfile.gettempdir(), f"ptekit-{uuid.uuid4().hex}")


def adopt(place: str) -> None:
    """In a worker, send there what every library and child process writes."""
    os.makedirs(place, mode=0o700, exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = place


def make_folder() -> Path:
    return Path(tempfile.mkdtemp())


def remove(folder: str | Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
