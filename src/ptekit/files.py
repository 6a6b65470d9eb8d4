"""Write files so that a failure or an interruption loses nothing."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ptekit import limits
from ptekit.errors import PtekitError

PathLike = str | os.PathLike[str]

_TEMPORARY_NAME = re.compile(r"\.ptekit-[0-9a-f]{32}\.tmp")


def output_path(where: PathLike, name: str) -> Path:
    """Resolve `where`, a file or a folder, to the path of the program. A path with no suffix is a folder."""
    path = Path(where).expanduser()
    is_folder = os.path.isdir(path) or os.fspath(where).endswith(os.sep) or not (path.suffix or os.path.exists(path))
    if os.path.isfile(path) and path.suffix.lower() != ".pte":
        with suppress(OSError), path.open("rb") as file:
            if (start := file.read(8)) and start[4:6] != b"ET":
                raise PtekitError(f"{path} exists and is not a program, so it would be lost. Name a .pte file.")
    return path / f"{name}.pte" if is_folder else path


def require_writable(path: Path) -> None:
    """Fail now, rather than after a long export, if `path` cannot be written."""
    if os.path.isdir(path):
        raise PtekitError(f"{path} is a folder. Name a file.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise PtekitError(f"cannot write in {folder}: {error.strerror}. Choose another place with -o.") from error


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Write every file in full under a temporary name, and only then rename them, in order: all of them, or none."""
    drafts: dict[Path, Path] = {}
    turns = ExitStack()
    try:
        for path in sorted({own.resolve().parent for own in contents}):
            path.mkdir(parents=True, exist_ok=True)
            turns.enter_context(_sole_writer(path))
        for path, content in contents.items():
            final = path.resolve()
            if final.exists() and not final.is_file():
                raise PtekitError(f"cannot write {path}: it exists and is not a file. Choose another name.")
            drafts[final] = _temporary_name(final)
            with drafts[final].open("xb") as file:
                if final.exists():
                    shutil.copymode(final, drafts[final])  # A private file stays private.
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        with ExitStack() as undo:
            for path, draft in drafts.items():
                undo.enter_context(_restored_on_error(path))
                draft.replace(path)
    except OSError as error:
        raise PtekitError(f"cannot write {path}: {error.strerror}.") from error
    finally:
        with turns:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)


@contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    """Two exports to one path must not mix their files. Any draft that is there meanwhile is a killed writer's."""
    with ExitStack() as stack:
        with suppress(OSError):  # Some network file systems have no locks.
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX)
            for name in filter(_TEMPORARY_NAME.fullmatch, os.listdir(folder)):
                (folder / name).unlink()
        yield


@contextmanager
def _restored_on_error(path: Path) -> Iterator[None]:
    """An old program is worth nothing beside new weights."""
    existed, backup = path.exists(), _temporary_name(path)
    with suppress(OSError):  # There is no such file yet, or the file system has no links.
        backup.hardlink_to(path)
    try:
        yield
    except BaseException:
        if backup.exists():
            backup.replace(path)
        elif not existed:
            path.unlink(missing_ok=True)
        raise
    finally:
        backup.unlink(missing_ok=True)


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".ptekit-{uuid.uuid4().hex}.tmp")


def files_under(path: Path, suffixes: Container[str] | None = None) -> Iterator[Path]:
    """List a folder at any depth, through links and without what is hidden. A file lists itself."""
    visited = set()
    yield from [path] if path.is_file() else ()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        depth = len(Path(folder).relative_to(path).parts)
        limits.require_within(depth, limits.FOLDER_DEPTH, "levels of folders", path, "Name one further in.")
        is_new = os.path.realpath(folder) not in visited  # Links may form a loop.
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if is_new and _is_visible(name))
        files = (Path(folder, name) for name in sorted(names) if is_new and _is_visible(name))
        yield from (x for x in files if (x.is_file() if suffixes is None else x.suffix.lower() in suffixes))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def named_files(values: Iterable[object]) -> list[Path]:
    """Pick out the compile specs that name a file, such as a board's description."""
    return [Path(x) for x in values if isinstance(x, str) and os.path.isfile(x)]


def as_path(name: PathLike) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise PtekitError(f"this takes a file's path, not a {type(name).__name__}. Save it first.")
    return Path(name).expanduser()


def read_bytes(path: PathLike, most: int = limits.PROGRAM_BYTES) -> bytes:
    try:
        status = (file := as_path(path)).stat()
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise PtekitError(f"{path} is a device. Name a file.")
        limits.require_within(status.st_size, most, "bytes", path, "Check that it is the right file.")
        return file.read_bytes()
    except OSError as error:
        raise PtekitError(f"cannot read {path}: {error.strerror}.") from error
