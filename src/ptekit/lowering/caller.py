"""Hand a graph to its target's compiler, in a worker, and get back the bytes of the program."""

from __future__ import annotations

import io
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from ptekit.errors import PtekitError, explained
from ptekit.integer_io import IntegerIo
from ptekit.lowering.compiler import compile_archive, try_archive
from ptekit.report import Delegation
from ptekit.runtime import host
from ptekit.targets.base import Target
from ptekit.targets.flow import LowerOptions
from ptekit.worker import WorkerError, shared_worker

if TYPE_CHECKING:
    from collections.abc import Collection

    from ptekit.capture.graph import Graph


@dataclass(frozen=True)
class Lowered:
    pte: bytes = b""
    delegation: Delegation | None = None
    companions: dict[str, bytes] = field(default_factory=dict)


def serialize(graph: Graph) -> bytes:
    archive = io.BytesIO()
    with explained("the graph cannot be serialized for the compiler"):
        program = graph.export()
        program.example_inputs = None
        torch.export.save(program, archive)
    return archive.getvalue()


def lower(archive: bytes, target: Target, options: LowerOptions) -> Lowered:
    work = f"lowering for {target}"
    compiled = shared_worker(target.sdk_python).call(work, compile_archive, archive, target, options)
    delegation = Delegation.model_validate(compiled.placement)
    if target.is_accelerator and not delegation.partitions:
        reasons = "; ".join(f"{op.operator}: {op.reason}" for op in delegation.on_cpu[:3])
        raise PtekitError(f"{target} takes none of the operations ({reasons}). Use another precision, or a CPU target.")
    # Asked of our own runtime, whichever ExecuTorch made the file.
    if missing := shared_worker().call("listing the runtime's kernels", host.missing_kernels, compiled.kernels):
        raise PtekitError(f"ExecuTorch's runtime has no kernel for {missing[0]}. Use other operators there.")
    return Lowered(compiled.pte, delegation, compiled.companions)


def compiles(archive: bytes, target: Target, options: LowerOptions, withheld: Collection[int]) -> bool:
    """Tell whether the vendor's compiler gets through with these operations on the CPU as well."""
    on_cpu = {**options.on_cpu, **dict.fromkeys(withheld, "")}
    trial = replace(options, on_cpu=on_cpu, etrecord=False, integer_io=IntegerIo())
    try:
        shared_worker(target.sdk_python).call(f"lowering for {target}", try_archive, archive, target, trial)
    except WorkerError as error:
        if not error.is_fault:
            raise
        return False
    return True
