"""The worker's side of lowering. It may run in a vendor's own Python 3.10, with only torch and ExecuTorch installed."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from ptekit import attention  # noqa: F401  It defines operators that a graph may hold.
from ptekit.binary import Binary
from ptekit.errors import explained
from ptekit.estimate import Estimate
from ptekit.formats.etrecord import ETRECORD_SUFFIX, Handles, by_instruction, name_program
from ptekit.nodes import operator_name, origin
from ptekit.runtime import latest
from ptekit.targets.base import Target
from ptekit.targets.flow import Lowering, LowerOptions, Setting
from ptekit.upstream.guards import Guards
from ptekit.upstream.torch_internals import serializing_rounding

if TYPE_CHECKING:
    from ptekit.lowering.listing import Listing
    from ptekit.report import Delegation

Archives = Mapping[str, "bytes | Listing"]
"""Each method's graph: a listing, or a .pt2."""
DebugHandles = Mapping[str, tuple[Handles, Mapping[int, int]]]
"""For each method, those of each instruction, and the origin mark of each."""


@dataclass(frozen=True)
class Lowered:
    binary: Binary = field(default_factory=Binary)
    delegation: Delegation | None = None
    companions: dict[str, bytes] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    doubtful: Mapping[str, Sequence[Setting]] = field(default_factory=dict)
    """For each method, sizes at which an assumption of the lowering is false."""
    planned_bytes: int | None = None
    partitions: Mapping[int, int | None] = field(default_factory=dict)
    debug_handles: DebugHandles = field(default_factory=dict)
    estimate: Estimate | None = None


@dataclass(frozen=True)
class Compiled:
    lowered: Lowered
    placement: dict[str, Any]
    """Its `delegation` as plain data, since another interpreter may have no pydantic."""
    kernels: dict[str, int | None]
    """The CPU kernels that the program calls, each with the origin mark of its first use."""
    ticket: str


def compile_archives(archives: Archives, target: Target, options: LowerOptions) -> Compiled:
    latest.forget()
    with _loaded(archives, target) as programs:
        return _compile(programs, target, options)


def _compile(programs: Mapping[str, ExportedProgram], target: Target, options: LowerOptions) -> Compiled:
    guards = {name: Guards(program, options.dynamic_axes.get(name, ())) for name, program in programs.items()}
    lowering = target.lower(programs, options)
    from ptekit.lowering.edge import to_executorch
    from ptekit.lowering.placement import origins_by_handle, partition_numbers, placement
    from ptekit.upstream.exir import weights_file

    places = placement(lowering, options.on_cpu)
    partitions = partition_numbers(lowering)
    origins = {name: origins_by_handle(lowering.edge.exported_program(name)) for name in programs}
    companions = _delegates(lowering) if options.dump_delegates else {}
    is_inline = options.inline_delegates or target.inlines_delegates
    program = to_executorch(lowering.edge, inline_delegates=is_inline, vanishing=options.vanishing_axes)
    if options.etrecord:
        with explained("ExecuTorch cannot save the ETRecord", "Export without --etrecord."):
            program.get_etrecord().save(record := io.BytesIO())
        name_program(record, program.buffer)
        companions[ETRECORD_SUFFIX] = record.getvalue()
    plans = program.executorch_program.execution_plan
    nodes = [node for name in programs for node in program.exported_program(name).graph.nodes]
    firsts = {operator_name(node): origin(node) for node in reversed(nodes) if node.op == "call_function"}
    kernels = {f"{x.name}.{x.overload}".rstrip("."): firsts.get(x.name) for plan in plans for x in plan.operators}
    doubtful = {name: own.doubtful() for name, own in guards.items()}
    binary, planned = Binary(program.buffer, weights_file(program)), sum(sum(x.non_const_buffer_sizes) for x in plans)
    handles = {name: (by_instruction(program.debug_handle_map[name]), origins[name]) for name in programs}
    return Compiled(
        Lowered(binary, None, companions, lowering.notes, doubtful, planned, partitions, handles, lowering.estimate),
        places,
        kernels,
        latest.keep(binary, lowering.stand_in),
    )


def try_archives(archives: Archives, target: Target, options: LowerOptions) -> None:
    """Go only as far as the vendor's compiler."""
    with _loaded(archives, target) as programs:
        target.lower(programs, options)


@contextmanager
def _loaded(archives: Archives, target: Target) -> Iterator[dict[str, ExportedProgram]]:
    target.start()
    import executorch.exir  # noqa: F401  It registers the quantized operators that the archive may hold.

    with ExitStack() as stack:
        listings = {name: x for name, x in archives.items() if not isinstance(x, bytes)}
        if listings:  # Another interpreter, with another ExecuTorch, is never sent one.
            from ptekit.upstream.shortcuts import lifted

            programs = stack.enter_context(lifted(listings))
        else:
            with serializing_rounding():
                programs = {name: torch.export.load(io.BytesIO(x)) for name, x in archives.items()}  # type: ignore[arg-type]
        yield programs


def _delegates(lowering: Lowering) -> dict[str, bytes]:
    from ptekit.lowering.edge import partitions_of

    partitions = partitions_of(lowering.edge)
    compiled = {f".delegate{index}.bin": bytes(part.processed_bytes) for index, part in enumerate(partitions)}
    return {suffix: content for suffix, content in compiled.items() if content} | dict(lowering.intermediates)
