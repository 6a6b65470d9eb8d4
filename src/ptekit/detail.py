"""Follow each operation of an export: where it runs, in which type, how far it strays, and how long it takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar

import torch
from torch import Tensor, fx

from ptekit.errors import PtekitError, explained
from ptekit.evidence import Evidence
from ptekit.formats.pte import PteFile
from ptekit.graph import Graph
from ptekit.isolation import running
from ptekit.language.whole import whole_graph, whole_inputs
from ptekit.making import Made, Maker
from ptekit.nodes import origin
from ptekit.precision import Precision
from ptekit.profiling import costs, dump_here, read_steps
from ptekit.quantize.simulation import simulator
from ptekit.report import Cost, Detail, Layer
from ptekit.tensors import Tensors, tensors_in
from ptekit.verify.compare import Meter
from ptekit.verify.noise import still_graph
from ptekit.verify.script import scenes

_VALUES_KEPT = 4096

_seen: ContextVar[dict[int, Tensor]] = ContextVar("seen")


def detail_of(maker: Maker, made: Made) -> Detail:
    operations, plan = maker.operations, made.plan
    errors, (times, operators) = _errors(maker, made), _times(maker, made)
    widening, partitions = maker.target.widening(plan.precision), made.lowered.partitions
    types = dict.fromkeys(operations.numbers(plan.widen), str(widening.precision) if widening else "float")
    if plan.precision.is_quantized:
        types |= dict.fromkeys(operations.numbers((*plan.keep_float, *plan.keep_on_cpu)), "float")
    layers = (
        Layer(
            method=ref.method,
            module=ref.module,
            operator=ref.operator,
            shape=next((str(list(_hints(x))) for x in tensors_in(node.meta.get("val"))), ""),
            place=_place(partitions, number) if made.lowered.delegation else "unknown",
            partition=partitions.get(number),
            widened_to=types.get(number),
            sqnr_db=errors.get(number),
            ms=round(times[number], 5) if number in times else None,
        )
        for number, (ref, node) in enumerate(zip(operations.refs, operations.nodes, strict=True))
    )
    return Detail(layers=tuple(layers), by_operator=operators)


def _hints(x: Tensor) -> Iterator[int]:
    """Dynamic axes have the example's size."""
    return (size if isinstance(size, int) else size.node.hint or 0 for size in x.shape)


def _place(partitions: Mapping[int, int | None], number: int) -> str:
    return "merged" if number not in partitions else "cpu" if partitions[number] is None else "delegate"


def _errors(maker: Maker, made: Made) -> dict[int, float]:
    """Each result in the simulation against the float graph's, so the error includes all that came before."""
    if made.plan.precision is Precision.FP32:
        return {}
    exact = {name: method.rewritten for name, method in maker.methods.items()}
    with explained("the error of each layer cannot be measured", "Leave out --report."):
        before, after = _results(maker, exact, Precision.FP32), _results(maker, made.graphs, made.plan.precision)
    errors = {}
    for number in (x for x in before if x in after and before[x].shape == after[x].shape):
        (meter := Meter(1)).add((before[number],), (after[number],))
        errors[number] = meter.sqnr_db()[0]
    return errors


def _results(maker: Maker, graphs: Mapping[str, Graph], precision: Precision) -> dict[int, Tensor]:
    modules = {name: simulator(_recording(still_graph(x)), precision, maker.target) for name, x in graphs.items()}
    token = _seen.set({})
    try:
        if maker.corpus and not any(graph.state for graph in graphs.values()):
            scene = scenes(maker.corpus)[-1]
            whole_graph(modules)(*whole_inputs(scene.passage, scene.rows))
        else:
            for name, module in modules.items():
                with running(module) as run:
                    run(_inputs(maker, name))
        return _seen.get()
    finally:
        _seen.reset(token)


def _inputs(maker: Maker, name: str) -> Tensors:
    method = maker.methods[name]
    return next(iter(method.dataset)).inputs if method.dataset and not maker.corpus else method.rewritten.example


def _recording(graph: Graph) -> Graph:
    graph = graph.fork()
    for number, node in {origin(node): node for node in graph.module.graph.nodes}.items():  # The last of its parts.
        if number is not None:
            with graph.module.graph.inserting_after(node):
                graph.module.graph.call_function(_record, (number, node))
    return graph


@fx.node.has_side_effect
def _record(number: int, result: object) -> None:
    """Keep an even sample. Its step is odd, so that it does not stay within a few channels."""
    for x in (x for x in tensors_in(result)[:1] if x.is_floating_point()):
        _seen.get()[number] = x.flatten()[:: x.numel() // _VALUES_KEPT | 1].to(torch.float32, copy=True)


def _times(maker: Maker, made: Made) -> tuple[Mapping[int, float], tuple[Cost, ...]]:
    times: Counter[int] = Counter()
    binary, named = made.lowered.binary, []
    if maker.target.evidence() is not Evidence.RAN or binary.ptd or not binary.pte:
        return times, ()
    for entry in (x for x in PteFile(binary.pte, "the program").methods if x.name in maker.methods):
        handles, origins = made.lowered.debug_handles[entry.name]
        # A file that does not run has failed its check, which the report shows.
        with suppress(PtekitError):
            dump = dump_here(binary.pte, entry.name, made.options.integer_io.encode(_inputs(maker, entry.name)))
            for step in read_steps(entry, dump, "the runtime's dump", handles).steps:
                named.append((step.operator, step.ms))
                if len(own := {origins[x] for x in step.handles if x in origins}) == 1:
                    times[own.pop()] += step.ms  # type: ignore[assignment]
    return times, costs(named)
