"""Every decision of an export, as data that can be saved, edited and replayed."""

from __future__ import annotations

import codecs
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ptekit.binary import FORWARD
from ptekit.files import PathLike, read_bytes, write_together
from ptekit.language.spec import LEAST_CONTEXT
from ptekit.limits import SETTINGS_BYTES
from ptekit.precision import Precision
from ptekit.schema import Schema

Reason = Literal["requested", "compiler fault", "wrong result", "unrepresentable", "accuracy"]
Remedy = Literal["widen", "keep_float", "keep_on_cpu", "decompose"]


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
    source: str | None = None
    """The file and line in the model's code, for the reader."""

    @property
    def ref(self) -> NodeRef:
        return NodeRef(**self.model_dump(exclude={"reason", "source"}))


class Plan(Schema):
    version: Literal[1] = 1
    target: str
    precision: Annotated[Precision, BeforeValidator(Precision.parse)]
    fingerprint: str
    """A digest of the captured graph's structure. Weights' values do not enter it."""
    context: int | None = Field(default=None, ge=LEAST_CONTEXT)
    """For a model that writes text, unless the export names another."""
    rewrites: tuple[str, ...]
    widen: tuple[KeptNode, ...] = ()
    """Operations that are quantized to the target's next wider type."""
    keep_float: tuple[KeptNode, ...] = ()
    """Operations that quantization leaves alone."""
    keep_on_cpu: tuple[KeptNode, ...] = ()
    """Operations that are neither quantized nor delegated."""
    decompose: tuple[KeptNode, ...] = ()
    """Operations that are replaced by simpler ones."""

    def keeping_on_cpu(self, refs: Iterable[NodeRef], reason: Reason) -> Plan:
        return self.with_remedy("keep_on_cpu", dict.fromkeys(refs), reason)

    def with_remedy(self, remedy: Remedy, sources: Mapping[NodeRef, str | None], reason: Reason) -> Plan:
        listed: tuple[KeptNode, ...] = getattr(self, remedy)
        known = {kept.ref for kept in listed}
        new = [ref for ref in sources if ref not in known]
        added = (KeptNode(**ref.model_dump(), reason=reason, source=sources[ref]) for ref in new)
        return self.model_copy(update={remedy: (*listed, *added)})

    def without(self, remedy: Remedy, refs: Container[NodeRef]) -> Plan:
        return self.model_copy(update={remedy: tuple(kept for kept in getattr(self, remedy) if kept.ref not in refs)})

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        return cls.from_json(read_bytes(path, SETTINGS_BYTES).removeprefix(codecs.BOM_UTF8), f"the plan {path}")

    def save(self, path: PathLike) -> None:
        write_together({Path(path).expanduser(): self.to_json().encode()})
