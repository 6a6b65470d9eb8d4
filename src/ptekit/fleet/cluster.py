"""Fill orders on a Ray cluster. Inputs go out and results come back as bytes, so no file system is shared."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ptekit.errors import PtekitError, describe, explained
from ptekit.files import files_under
from ptekit.fleet.hosts import Host, Outcome
from ptekit.fleet.orders import Order
from ptekit.installation import source_digest
from ptekit.preflight import source_of

_RETRIES = 2
_MOST_SHIPPED_BYTES = 8 << 30


@dataclass(frozen=True)
class _Parcel:
    name: str
    """That of the file or folder which an option names."""
    files: dict[str, bytes]
    digest: str


def fill_on_ray(
    orders: Sequence[Order], memory: Callable[[Order], int], address: str, verbose: bool
) -> Generator[tuple[Order, Outcome], None, None]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with explained("Ray is not installed", "Run: pip install ray (the extra 'ray')."):
        import ray
    is_ours = not ray.is_initialized()
    with explained(f"cannot reach a Ray cluster at {address}", "Give its head's HOST:PORT."):
        if is_ours:
            ray.init(address, log_to_driver=verbose, configure_logging=False)
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        task, parcel = ray.remote(_fill_there), cache(lambda *own: ray.put(_packed(*own)))
        pending: dict[Any, Order] = {}
        for order in orders:
            is_factory = source_of(order.model) == "factory"
            try:
                parcels = {key: parcel(x, is_factory and key == "model") for key, x in order.inputs().items()}
            except PtekitError as error:
                yield order, Outcome(error=str(error))
                continue
            needs = _needs(order, memory(order), nodes)
            pending[task.options(**needs, max_retries=_RETRIES).remote(order, source_digest(), verbose, **parcels)] = (
                order
            )
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = Outcome(error=f"Ray could not finish it: {describe(error)}")
            yield pending.pop(done), outcome
    finally:
        if is_ours:
            ray.shutdown()


def _needs(order: Order, memory: int, nodes: Sequence[dict[str, float]]) -> dict[str, float]:
    """Ask only for what some node has, or the task would wait for ever."""
    gpus = [node for node in nodes if node.get("GPU")] if order.find_target().uses_a_gpu else []
    most = max(node.get("memory", 0) for node in gpus or nodes)
    return {"num_cpus": 1, "num_gpus": 1 if gpus else 0, "memory": int(min(memory, most))}


def _packed(path: Path, with_neighbours: bool) -> _Parcel:
    """A factory may import the modules beside it."""
    if not path.exists():
        raise PtekitError(f"{path} does not exist.")
    files = sorted(path.parent.glob("*.py")) if with_neighbours else list(files_under(path))
    if sum(file.stat().st_size for file in files) > _MOST_SHIPPED_BYTES:
        raise PtekitError(f"{path} is more than 8 GB, too much to send to each node. Name a smaller part of it.")
    with explained(f"cannot read {path}"):
        contents = {str(file.relative_to(path.parent)): file.read_bytes() for file in files}
    digest = hashlib.sha256(repr({name: hashlib.sha256(x).digest() for name, x in contents.items()}).encode())
    return _Parcel(path.name, contents, digest.hexdigest())


def _fill_there(order: Order, digest: str, verbose: bool, **parcels: _Parcel) -> Outcome:
    """Ray reuses its processes, and with them the host and what it keeps."""
    if digest != source_digest():
        return Outcome(error="a node has another ptekit than this machine. Install the same on all.")
    host, scratch = _place(os.environ.get("CUDA_VISIBLE_DEVICES"))
    for own in parcels.values():
        for name, content in {} if (folder := Path(scratch.name, own.digest)).exists() else own.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    unpacked = {key: Path(scratch.name, x.digest, x.name) for key, x in parcels.items()}
    return host.fill(order.with_inputs(unpacked), verbose)


@cache
def _place(visible_gpus: str | None) -> tuple[Host, tempfile.TemporaryDirectory[str]]:
    return Host(threads=1), tempfile.TemporaryDirectory(prefix="ptekit-")
