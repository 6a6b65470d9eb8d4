"""Do what a build file asks for and is not yet done, and keep the manifest."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from ptekit.errors import PtekitError, UsageError
from ptekit.evidence import Evidence
from ptekit.files import PathLike, read_bytes, require_writable, write_together
from ptekit.fleet.cluster import fill_on_ray
from ptekit.fleet.hosts import Outcome
from ptekit.fleet.local import fill_here
from ptekit.fleet.orders import Order, read_orders
from ptekit.fleet.stamps import Stamps
from ptekit.report import Accuracy
from ptekit.schema import Schema

MANIFEST = "ptekit-manifest.json"


class Artifact(Schema):
    sha256: str
    bytes: int


class Entry(Schema):
    name: str
    status: Literal["built", "kept", "failed"]
    """`kept` if an earlier build made it, from the same inputs."""
    error: str | None = None
    model: str | None = None
    target: str | None
    precision: str | None
    files: dict[str, Artifact] = {}  # noqa: RUF012
    evidence: Evidence | None = None
    passed: bool | None = None
    accuracy: tuple[Accuracy, ...] = ()
    sqnr_db: float | None = None
    """Of the worst output."""
    seconds: float = 0.0
    stamp: str | None = None
    build_file: str = ""
    """From the output folder, which several may share."""


class Manifest(Schema):
    version: Literal[1] = 1
    exports: tuple[Entry, ...]

    @property
    def failures(self) -> list[Entry]:
        return [entry for entry in self.exports if entry.status == "failed"]


def build(
    file: PathLike = "ptekit.toml",
    *,
    jobs: int | None = None,
    ray: str | None = None,
    verbose: bool = False,
    on_entry: Callable[[Entry], object] = lambda entry: None,
) -> Manifest:
    """A failed export raises nothing: see the manifest's `failures`."""
    if jobs is not None and (jobs < 1 or ray):
        raise UsageError("--jobs is a number from 1 up, for a build on this machine. Ray counts its own cores.")
    folder, orders = read_orders(path := Path(file).expanduser())
    own_file = os.path.relpath(path.resolve(), folder.resolve())
    require_writable(folder / MANIFEST)
    stamps, earlier = Stamps(), _earlier(folder)
    wanted = {order.stem: stamps.of(order) for order in orders}
    entries = {
        name: entry.model_copy(update={"status": "kept"})
        for name, stamp in wanted.items()
        if stamp and (entry := earlier.get(name)) and entry.stamp == stamp and _is_whole(entry, folder)
    }

    def save() -> Manifest:
        """After each export, so that a build which is killed has lost only those in hand."""
        ours = [entries[name].model_copy(update={"build_file": own_file}) for name in wanted if name in entries]
        others = [
            x
            for x in _earlier(folder).values()
            if x.name not in wanted and x.build_file != own_file and os.path.isfile(folder / x.build_file)
        ]
        write_together({folder / MANIFEST: Manifest(exports=(*others, *ours)).to_json().encode()})
        return Manifest(exports=tuple(ours))

    if due := [order for order in orders if order.stem not in entries]:
        fill = partial(fill_on_ray, address=ray) if ray else partial(fill_here, jobs=jobs)
        with closing(fill(due, stamps.memory, verbose=verbose)) as outcomes:
            for order, outcome in outcomes:
                entries[order.stem] = entry = _saved(order, outcome, wanted[order.stem], folder)
                save()
                on_entry(entry)
    return save()


def _earlier(folder: Path) -> dict[str, Entry]:
    with suppress(PtekitError):
        return {x.name: x for x in Manifest.from_json(read_bytes(folder / MANIFEST)).exports}
    return {}


def _is_whole(entry: Entry, folder: Path) -> bool:
    with suppress(PtekitError):
        return all(_artifact(read_bytes(folder / name)) == own for name, own in entry.files.items())
    return False


def _artifact(content: bytes) -> Artifact:
    return Artifact(sha256=hashlib.sha256(content).hexdigest(), bytes=len(content))


def _saved(order: Order, outcome: Outcome, stamp: str | None, folder: Path) -> Entry:
    error, seconds = outcome.error, round(outcome.seconds, 1)
    try:
        write_together({folder / name: content for name, content in outcome.files.items()})
    except PtekitError as fault:
        error = str(fault)
    if error or not (report := outcome.report):
        asked = {"target": order.target, "precision": order.precision}
        return Entry(name=order.stem, status="failed", error=error, seconds=seconds, **asked)  # type: ignore[arg-type]
    checks = report.check.methods.values() or [report.check]
    return Entry(
        name=order.stem,
        status="built",
        model=report.model,
        target=report.target,
        precision=str(report.precision),
        files={name: _artifact(content) for name, content in outcome.files.items()},
        evidence=report.evidence,
        passed=report.check.passed,
        accuracy=tuple(own for check in checks for own in check.accuracy[-1:]),
        sqnr_db=min((output.sqnr_db for check in checks for output in check.outputs), default=None),
        seconds=seconds,
        stamp=stamp,
    )
