"""What a saved CUDA program needs: its own weights, and a GPU that can run its kernels."""

from __future__ import annotations

import hashlib
import io
import platform
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptekit.errors import PtekitError
from ptekit.formats.flatbuffer import reading
from ptekit.formats.pte import Delegate, read_weights
from ptekit.targets.cuda.gpu import Gpu

GRAPH_SPEC, HOST_SPEC = "ptekit_cuda_graph", "ptekit_host"
_MAGIC = b"ETCUDAFQN0"


@dataclass(frozen=True)
class Manifest:
    """A delegate's own bytes, as `encode_cuda_aoti_metadata` writes them. That module takes seconds to import."""

    architectures: tuple[tuple[int, int], ...] = ()
    """For each build: the GPU that it is for, and the oldest that can compile its PTX. Zero means unstated."""
    weights: tuple[str, ...] = ()

    @classmethod
    def of(cls, delegate: Delegate, origin: str) -> Manifest:
        stream = io.BytesIO(delegate.data)
        if stream.read(len(_MAGIC)) != _MAGIC:
            return cls()  # An older ExecuTorch's, which states neither.

        def read(layout: str) -> tuple[Any, ...]:
            return struct.unpack(layout, stream.read(struct.calcsize(layout)))

        def read_text() -> str:
            return stream.read(*read("<I")).decode()

        architectures, weights = [], []
        with reading(origin):
            for _ in range(*read("<I")):
                architectures.append(read("<III")[:2])
                read_text()
            for _ in range(*read("<I")):
                read_text()
                weights.append(read_text())
                stream.seek(16 * read("<QiiqI")[-1], io.SEEK_CUR)
        return cls(tuple(architectures), tuple(weights))

    def runs_on(self, sm: int) -> bool:
        return not self.architectures or any(own in (0, sm) or 0 < ptx <= sm for own, ptx in self.architectures)


def require_own_weights(manifests: Sequence[Manifest], ptd: bytes, place: str, origin: str) -> None:
    """A weight's key ends in the SHA-256 of its bytes. The runtime only looks the key up."""
    stored = read_weights(ptd, place)
    for key in {key for manifest in manifests for key in manifest.weights}:
        if digest := re.search(r":([0-9a-f]{64})$", key):
            if key not in stored:
                raise PtekitError(f"{place} holds another export's weights, not those of {origin}. Copy both again.")
            if hashlib.sha256(stored[key]).hexdigest() != digest[1]:
                raise PtekitError(f"{place} is damaged. Copy or export it again.")


def require_fitting_host(delegates: Sequence[Delegate], manifests: Sequence[Manifest], gpu: Gpu, origin: str) -> None:
    built_for = " and ".join(sorted({f"sm_{sm}" for own in manifests for sm, _ in own.architectures if sm})) or "NVIDIA"
    if gpu.sm is None:
        raise PtekitError(f"{origin} needs an {built_for} GPU, and cannot run on this machine. {gpu.obstacle}")
    if not all(manifest.runs_on(gpu.sm) for manifest in manifests):
        raise PtekitError(
            f"{origin} was built for {built_for}, and this GPU is sm_{gpu.sm}. Export with -t cuda:sm_{gpu.sm}."
        )
    own = platform.machine()
    for cpu in {delegate.specs.get(HOST_SPEC, own.encode()).decode(errors="replace") for delegate in delegates} - {own}:
        raise PtekitError(f"{origin} holds host code for {cpu}, and this machine is {own}. Export on an {own} machine.")
