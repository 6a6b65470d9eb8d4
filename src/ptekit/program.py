"""The result of an export."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from ptekit.errors import PtekitError
from ptekit.files import PathLike, output_path, write_together
from ptekit.plan import Plan
from ptekit.report import Report

GOLDEN_SUFFIX = ".golden.safetensors"
PLAN_SUFFIX = ".plan.json"


@dataclass(frozen=True)
class Program:
    _pte: bytes | None = field(repr=False)
    report: Report
    companions: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The files that go beside it, by suffix."""

    @property
    def buffer(self) -> bytes:
        """The bytes of the .pte."""
        if self._pte is None:
            raise PtekitError("a dry run makes no .pte. Export without dry_run, or call save_companions for the rest.")
        return self._pte

    @property
    def plan(self) -> Plan:
        return self.report.plan

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def save(self, path: PathLike = ".", *, plan: bool = False) -> Path:
        """Write the program and its companions atomically, to a file or into a folder. Return the program's path."""
        destination = output_path(path, file_stem(self.report.model))
        # The program goes last, so that a new one never stands beside old companions.
        write_together(self.companion_files(path, plan=plan) | {destination: self.buffer})
        return destination

    def save_companions(self, path: PathLike = ".", *, plan: bool = False) -> list[Path]:
        """Write only the files that would stand beside a program at `path`, as after a dry run."""
        write_together(files := self.companion_files(path, plan=plan))
        return list(files)

    def companion_files(self, path: PathLike = ".", *, plan: bool = False) -> dict[Path, bytes]:
        destination = output_path(path, file_stem(self.report.model))
        companions = self.companions | ({PLAN_SUFFIX: self.plan.to_json().encode()} if plan else {})
        return {companion_path(destination, suffix): content for suffix, content in companions.items()}


def companion_path(program: Path, suffix: str) -> Path:
    return program.with_name(program.name.removesuffix(".pte") + suffix)


def file_stem(model_name: str) -> str:
    """Name a file after a model: `timm/resnet18.a1_in1k` gives `resnet18.a1_in1k`, and `net.py:small` gives `small`."""
    return re.split("[/:]", model_name)[-1].removesuffix(".pt2") or "model"
