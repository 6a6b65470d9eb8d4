"""Finished programs, kept under a digest of all that went into them."""

from __future__ import annotations

import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ptekit.cache.freshness import eager_still_gives
from ptekit.capture import Captured
from ptekit.errors import PtekitError
from ptekit.program import Program
from ptekit.report import Report

FOLDER_VARIABLE, SIZE_VARIABLE = "PTEKIT_CACHE", "PTEKIT_CACHE_GB"
_DEFAULT_GB = 5
_OURS = re.compile(r"[0-9a-f]{64}\.(zip|[0-9a-f]{32}\.tmp)")
_REPORT, _PROGRAM = "report.json", "program.pte"


@dataclass(frozen=True)
class Cache:
    """It only ever saves time: whatever goes wrong in it, the export goes on without it."""

    folder: Path
    most_bytes: int

    @classmethod
    def of_the_user(cls) -> Cache | None:
        """Give None if it is switched off, or if anyone else could read or plant an entry."""
        root = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("ptekit")
        folder, most_bytes = Path(root, "programs").expanduser(), _most_bytes()
        with suppress(OSError):
            if most_bytes:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if (status := folder.stat()).st_uid == os.getuid() and not status.st_mode & 0o077:
                    return cls(folder, most_bytes)
        return None

    def program(self, key: str, methods: Mapping[str, Captured]) -> Program | None:
        """Give the program that was stored under the key, if its check still speaks of this model."""
        program = self._load(key)
        return program if program and eager_still_gives(program, methods) else None

    def _load(self, key: str) -> Program | None:
        """A zip file has a checksum for each member, so damage shows."""
        with suppress(Exception), zipfile.ZipFile(path := self.folder / f"{key}.zip") as entry:
            files = {name: entry.read(name) for name in entry.namelist()}
            if entry.comment == _seal(key, list(files)):
                os.utime(path)
                report = Report.from_json(files.pop(_REPORT), "a cached report")
                return Program(files.pop(_PROGRAM), report, files)
        return None

    def store(self, key: str, program: Program) -> None:
        files = {_REPORT: program.report.to_json().encode(), _PROGRAM: program.buffer, **program.companions}
        draft = self.folder / f"{key}.{uuid.uuid4().hex}.tmp"
        with suppress(OSError):
            # The user's own file is yet to be saved, and must still fit on the disk.
            if sum(map(len, files.values())) > min(self.most_bytes, shutil.disk_usage(self.folder).free / 4):
                return
            try:
                with zipfile.ZipFile(draft, "x") as entry:
                    entry.comment = _seal(key, list(files))
                    for name, content in files.items():
                        entry.writestr(name, content)
                draft.replace(self.folder / f"{key}.zip")
            finally:
                draft.unlink(missing_ok=True)
            self._evict()

    def _evict(self) -> None:
        """Those that were used longest ago go first, as do drafts that a killed export left."""
        entries, total = [], 0
        for path in self.folder.iterdir():
            with suppress(OSError):  # Another export has just removed it.
                entries += [(path.stat(), path)] if _OURS.fullmatch(path.name) else []
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if (total := total + status.st_size) > self.most_bytes:
                path.unlink(missing_ok=True)


def _seal(key: str, names: list[str]) -> bytes:
    """Shows an entry that was renamed, or that has lost a member."""
    return " ".join([key, *names]).encode()


def _most_bytes() -> int:
    text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < 1e9:
            return int(float(text) * 1e9)
    raise PtekitError(f"{SIZE_VARIABLE} is {text!r}. Set it to a number of gigabytes, or to 0 for no cache.")
