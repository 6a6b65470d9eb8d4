"""Every decision of an export, as data that can be saved, edited and replayed."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ptekit.binary import FORWARD
from ptekit.files import PathLike, read_bytes, write_together
from ptekit.precision import Precision
from ptekit.schema import Schema

Reason = Literal["requested", "compiler fault"]


class NodeRef(Schema):
    """One operation, named in the model's own terms."""

    module: str
    """The path of the module that runs it; empty for the model's own `forward`."""
    call: int = 0
    """Which call of that module, where it is used more than once."""
    operator: str
    """Such as `aten::linear`."""
    ordinal: int = 0
    """Which use of the operator within that call."""
    method: str = FORWARD
    """Which method of the program."""

    def __str__(self) -> str:
        place = f"{self.operator} #{self.ordinal} in call {self.call} of {self.module or self.method}"
        return f"{place}, in {self.method}" if self.module and self.method != FORWARD else place


class KeptNode(NodeRef):
    reason: Reason = "requested"

    @property
    def ref(self) -> NodeRef:
        return NodeRef(**self.model_dump(exclude={"reason"}))


class Plan(Schema):
    version: Literal[1] = 1
    target: str
    precision: Precision
    fingerprint: str
    """A digest of the captured graph's structure. Weights' values do not enter it."""
    rewrites: tuple[str, ...]
    keep_float: tuple[NodeRef, ...] = ()
    """Operations that quantization leaves alone."""
    keep_on_cpu: tuple[KeptNode, ...] = ()
    """Operations that are neither quantized nor delegated."""

    def keeping_on_cpu(self, refs: Iterable[NodeRef], reason: Reason) -> Plan:
        known = {kept.ref for kept in self.keep_on_cpu}
        added = (KeptNode(**ref.model_dump(), reason=reason) for ref in refs if ref not in known)
        return self.model_copy(update={"keep_on_cpu": (*self.keep_on_cpu, *added)})

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        return cls.from_json(read_bytes(path).removeprefix(codecs.BOM_UTF8), f"the plan {path}")

    def save(self, path: PathLike) -> None:
        write_together({Path(path): self.to_json().encode()})
