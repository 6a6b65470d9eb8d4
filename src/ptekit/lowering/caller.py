"""Hand a graph to its target's compiler, in a worker, and get back the bytes of the program."""

from __future__ import annotations

import io
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ptekit.errors import PtekitError, UnlowerableError, explained
from ptekit.integer_io import IntegerIo
from ptekit.lowering.compiler import Archives, Lowered, compile_archives, try_archives
from ptekit.lowering.listing import Listing
from ptekit.report import Delegation
from ptekit.runtime import host
from ptekit.targets.base import Target
from ptekit.targets.flow import LowerOptions
from ptekit.upstream.torch_internals import serializing_rounding
from ptekit.warm_up import compiler_worker
from ptekit.worker import WorkerError, shared_worker

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping

    from ptekit.graph import Graph


def serialize(graphs: Mapping[str, Graph], target: Target, options: LowerOptions) -> Archives:
    """An ETRecord needs all that the stock lowering records."""
    if target.takes_shortcuts and not options.etrecord:
        listings = {name: own for name, graph in graphs.items() if (own := Listing.of(graph))}
        if len(listings) == len(graphs):
            return listings
    return {name: _pt2(graph) for name, graph in graphs.items()}


def _pt2(graph: Graph) -> bytes:
    archive = io.BytesIO()
    with explained("the graph cannot be serialized for the compiler"), serializing_rounding():
        program = graph.export()
        program.example_inputs = None
        for node in program.graph.nodes:  # The archive joins a stack's parts with commas and semicolons.
            if stack := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {
                    _joinable(k): (_joinable(path), kind) for k, (path, kind) in stack.items()
                }
        torch.export.save(program, archive)
    return archive.getvalue()


def _joinable(name: str) -> str:
    return name.replace(",", "_").replace(";", "_")


def lower(
    archives: Archives, target: Target, options: LowerOptions, meanwhile: Callable[[], None] = lambda: None
) -> Lowered:
    with compiler_worker(target).spoilt_by_faults(target.faults_spoil_process) as worker:
        compiled = worker.call(
            f"lowering for {target}", compile_archives, archives, target, options, meanwhile=meanwhile
        )
    delegation = Delegation.model_validate(compiled.placement)
    # Asked of our own runtime, whichever ExecuTorch made the file.
    runtime = shared_worker() if target.sdk_python else worker
    if missing := sorted(compiled.kernels.keys() - runtime.call("listing the runtime's kernels", host.kernel_names)):
        raise no_kernel(missing[0].partition(".")[0], compiled.kernels[missing[0]])
    binary = replace(compiled.lowered.binary, receipt=(compiled.ticket, compiled.lowered.binary.pte))
    return replace(compiled.lowered, binary=binary, delegation=delegation)


def no_kernel(operator: str, operation: int | None) -> UnlowerableError:
    return UnlowerableError(f"ExecuTorch's runtime has no kernel for {operator}.", operation)


def require_delegation(lowered: Lowered, target: Target) -> None:
    if target.is_accelerator and lowered.delegation and not lowered.delegation.partitions:
        reasons = "; ".join(f"{op.operator}: {op.reason}" for op in lowered.delegation.on_cpu[:3])
        raise PtekitError(f"{target} takes none of the operations ({reasons}). Use another precision, or a CPU target.")


def compiles(archives: Archives, target: Target, options: LowerOptions, withheld: Collection[int]) -> bool:
    """Tell whether the vendor's compiler gets through with these operations on the CPU as well."""
    on_cpu = {**options.on_cpu, **dict.fromkeys(withheld, "")}
    trial = replace(options, on_cpu=on_cpu, etrecord=False, integer_io=IntegerIo())
    try:
        with compiler_worker(target).spoilt_by_faults(target.faults_spoil_process) as worker:
            worker.call(f"lowering for {target}", try_archives, archives, target, trial)
    except WorkerError as error:
        if not error.is_fault:
            raise
        return False
    return True
