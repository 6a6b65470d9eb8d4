"""The worker's side of lowering. It may run in a vendor's own Python 3.10, with only torch and ExecuTorch installed."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.errors import explained
from ptekit.runtime import stand_ins
from ptekit.targets.base import Target
from ptekit.targets.flow import Lowering, LowerOptions

ETRECORD_SUFFIX = ".etrecord"


@dataclass(frozen=True)
class Compiled:
    pte: bytes
    placement: dict[str, Any]
    kernels: frozenset[str]
    """The CPU kernels that the program calls."""
    companions: dict[str, bytes]


def compile_archive(archive: bytes, target: Target, options: LowerOptions) -> Compiled:
    lowering = _lower(archive, target, options)
    from ptekit.lowering.edge import to_executorch
    from ptekit.lowering.placement import placement

    places = placement(lowering, options.on_cpu)
    companions = _delegates(lowering) if options.dump_delegates else {}
    with explained("ExecuTorch cannot emit the program"):
        program = to_executorch(lowering.edge, inline_delegates=options.inline_delegates or target.inlines_delegates)
    if options.etrecord:
        with explained("ExecuTorch cannot save the ETRecord", "Export without --etrecord."):
            program.get_etrecord().save(record := io.BytesIO())
        companions[ETRECORD_SUFFIX] = record.getvalue()
    plans = program.executorch_program.execution_plan
    kernels = frozenset(f"{kernel.name}.{kernel.overload}".rstrip(".") for plan in plans for kernel in plan.operators)
    stand_ins.keep(program.buffer, lowering.stand_in)
    return Compiled(program.buffer, places, kernels, companions)


def try_archive(archive: bytes, target: Target, options: LowerOptions) -> None:
    """Go only as far as the vendor's compiler."""
    _lower(archive, target, options)


def _lower(archive: bytes, target: Target, options: LowerOptions) -> Lowering:
    target.start()
    import executorch.exir  # noqa: F401  It registers the quantized operators that the archive may hold.

    return target.lower(torch.export.load(io.BytesIO(archive)), options)


def _delegates(lowering: Lowering) -> dict[str, bytes]:
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    partitions = get_lowered_backend_modules(lowering.edge.exported_program().graph_module)
    compiled = {f".delegate{index}.bin": bytes(part.processed_bytes) for index, part in enumerate(partitions)}
    return {suffix: content for suffix, content in compiled.items() if content} | dict(lowering.intermediates)
