"""What an order depends on, found without importing torch: a digest for reruns, and a guess at its memory."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ptekit.files import files_under
from ptekit.fleet.orders import Order
from ptekit.installation import installation
from ptekit.preflight import source_of

_BASE_BYTES = 5 << 29  # Two interpreters with their libraries, and a calibration.
_WEIGHT_COPIES = 6
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pt2")


class Stamps:
    """For one build, during which nothing is looked at twice."""

    def __init__(self) -> None:
        self._listing, self._revision = cache(_listing), cache(_revision)
        self._installation = hashlib.sha256(repr(list(installation())).encode()).hexdigest()

    def of(self, order: Order) -> str | None:
        """Give None if only an export can tell: a factory's code, or a plug-in's, may read anything."""
        inputs, source = order.inputs(), source_of(order.model)
        revision = self._revision(order.model) if source == "hub" and "model" not in inputs else ("", 0)
        target = order.find_target()
        if (
            source == "factory"
            or not target.is_built_in
            or revision is None
            or order.options.sdk_python
            or not order.options.cache
        ):
            return None
        parts = order.model_dump_json(exclude={"time_limit"}), self._installation, revision, target.tools()
        return hashlib.sha256(repr((parts, [self._listing(path) for path in inputs.values()])).encode()).hexdigest()

    def memory(self, order: Order) -> int:
        inputs = order.inputs()
        files = (own for key in ("model", "weights") if key in inputs for own in self._listing(inputs[key]))
        weights = sum(size for name, size, _ in files if name.endswith(_WEIGHT_SUFFIXES))
        if source_of(order.model) == "hub" and "model" not in inputs:
            weights += (self._revision(order.model) or ("", 0))[1]
        return _BASE_BYTES + _WEIGHT_COPIES * weights


def _listing(path: Path) -> list[tuple[str, int, Any]]:
    found = ((str(file), file.stat()) for file in files_under(path))
    return [(name, status.st_size, (status.st_mtime_ns, status.st_ctime_ns)) for name, status in found]


def _revision(name: str) -> tuple[str, int] | None:
    """Give the commit of a hub model, and the size of its weights if they are one file."""
    import huggingface_hub as hub

    with suppress(Exception):
        commit, size = Path(hub.hf_hub_download(name, "config.json")).parent.name, 0
        with suppress(Exception):
            size = hub.get_hf_file_metadata(hub.hf_hub_url(name, "model.safetensors")).size or 0
        return commit, size
    return None
