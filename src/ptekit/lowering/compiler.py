"""The worker's side of lowering. It may run in a vendor's own Python 3.10, with only torch and ExecuTorch installed."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.binary import Binary
from ptekit.errors import explained
from ptekit.runtime import stand_ins
from ptekit.targets.base import Target
from ptekit.targets.flow import Lowering, LowerOptions

ETRECORD_SUFFIX = ".etrecord"

Archives = Mapping[str, bytes]
"""Each method's serialized graph."""


@dataclass(frozen=True)
class Compiled:
    binary: Binary
    placement: dict[str, Any]
    kernels: frozenset[str]
    """The CPU kernels that the program calls."""
    companions: dict[str, bytes]
    notes: tuple[str, ...]


def compile_archives(archives: Archives, target: Target, options: LowerOptions) -> Compiled:
    lowering = _lower(archives, target, options)
    from ptekit.lowering.edge import to_executorch
    from ptekit.lowering.placement import placement
    from ptekit.upstream.exir import weights_file

    places = placement(lowering, options.on_cpu)
    companions = _delegates(lowering) if options.dump_delegates else {}
    program = to_executorch(lowering.edge, inline_delegates=options.inline_delegates or target.inlines_delegates)
    if options.etrecord:
        with explained("ExecuTorch cannot save the ETRecord", "Export without --etrecord."):
            program.get_etrecord().save(record := io.BytesIO())
        companions[ETRECORD_SUFFIX] = record.getvalue()
    plans = program.executorch_program.execution_plan
    kernels = frozenset(f"{kernel.name}.{kernel.overload}".rstrip(".") for plan in plans for kernel in plan.operators)
    stand_ins.keep(program.buffer, lowering.stand_in)
    return Compiled(Binary(program.buffer, weights_file(program)), places, kernels, companions, lowering.notes)


def try_archives(archives: Archives, target: Target, options: LowerOptions) -> None:
    """Go only as far as the vendor's compiler."""
    _lower(archives, target, options)


def _lower(archives: Archives, target: Target, options: LowerOptions) -> Lowering:
    target.start()
    import executorch.exir  # noqa: F401  It registers the quantized operators that the archive may hold.

    return target.lower({name: torch.export.load(io.BytesIO(x)) for name, x in archives.items()}, options)


def _delegates(lowering: Lowering) -> dict[str, bytes]:
    from ptekit.lowering.edge import partitions_of

    partitions = partitions_of(lowering.edge)
    compiled = {f".delegate{index}.bin": bytes(part.processed_bytes) for index, part in enumerate(partitions)}
    return {suffix: content for suffix, content in compiled.items() if content} | dict(lowering.intermediates)
