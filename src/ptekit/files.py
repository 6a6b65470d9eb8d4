"""Write files so that a failure or an interruption loses nothing."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from ptekit.errors import PtekitError

PathLike = str | os.PathLike[str]


def output_path(where: PathLike, name: str) -> Path:
    """Resolve `where`, a file or a folder, to the path of the program. A path with no suffix is a folder."""
    path = Path(where).expanduser()
    is_folder = path.is_dir() or os.fspath(where).endswith(os.sep) or not (path.suffix or path.exists())
    return path / f"{name}.pte" if is_folder else path


def require_writable(path: Path) -> None:
    """Fail now, rather than after a long export, if `path` cannot be written."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise PtekitError(f"cannot write in {folder}: {error.strerror}. Choose another place with -o.") from error


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Write every file in full under a temporary name, and only then rename them, in order."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            final = path.resolve()
            if final.exists() and not final.is_file():
                raise PtekitError(f"cannot write {path}: it exists and is not a file. Choose another name.")
            final.parent.mkdir(parents=True, exist_ok=True)
            drafts[final] = final.with_name(f".ptekit-{uuid.uuid4().hex}.tmp")
            with drafts[final].open("xb") as file:
                if final.exists():
                    shutil.copymode(final, drafts[final])  # A private file stays private.
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise PtekitError(f"cannot write {path}: {error.strerror}.") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise PtekitError(f"cannot read {path}: {error.strerror}.") from error
