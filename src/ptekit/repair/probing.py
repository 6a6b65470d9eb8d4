"""Find the first operation at fault: lower the graph up to an operation, and compare the values that are live there."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import count, islice

import torch

from ptekit.binary import FORWARD, Binary
from ptekit.capture.flat import FlatModule
from ptekit.errors import PtekitError
from ptekit.graph import Graph
from ptekit.isolation import running
from ptekit.lowering.caller import lower, serialize
from ptekit.making import Made, Maker
from ptekit.nodes import is_dequantize, origin
from ptekit.plan import Plan, Remedy
from ptekit.precision import Precision
from ptekit.quantize.dynamic import dynamic_source
from ptekit.quantize.simulation import simulator
from ptekit.runtime.session import Session
from ptekit.tensors import Tensors, tensors_in
from ptekit.verify.compare import are_close
from ptekit.verify.gates import Criteria
from ptekit.verify.noise import still_graph
from ptekit.verify.probes import probes

_FRESH_INPUTS = 3
_SAMPLES = 8
# In a narrower type one differently rounded step spreads through the graph, so only a gross error tells.
_GROSS_DB, _NARROW_MARGIN_DB = 12.0, 6.0


class Prober:
    def __init__(self, maker: Maker, made: Made | None) -> None:
        """`made` is the program that failed its check. Without one, the question is only whether a graph lowers."""
        self.maker, self.runs, self._doubtful = maker, made is not None, made.lowered.doubtful if made else {}
        self._graphs, self._inputs, self._attempts = cache(maker.graph), cache(self._inputs_of), count(1)

    def first_fault(self, plan: Plan) -> int | None:
        refs = self.maker.operations.refs
        for method in self.maker.methods:
            numbers = [number for number, ref in enumerate(refs) if ref.method == method]
            if numbers and not self.is_right(plan, numbers[-1], is_whole=True):
                return numbers[bisect_left(numbers[:-1], True, key=lambda number: not self.is_right(plan, number))]
        return None

    def revised(self, plan: Plan, remedies: Iterable[Remedy], numbers: Sequence[int]) -> Plan:
        sources = self.maker.operations.sources(numbers)
        for remedy in remedies:
            plan = plan.with_remedy(remedy, sources, "wrong result" if self.runs else "compiler fault")
        return plan

    def is_right(self, plan: Plan, last: int, *, is_whole: bool = False) -> bool:
        """Tell whether the program is right up to and including that operation."""
        maker, method = self.maker, self.maker.operations.refs[last].method
        maker.progress.show(f"Looking for the operation at fault: attempt {next(self._attempts)}")
        try:
            graph = still_graph(self._graphs(plan, method))
            graph = graph if is_whole else _up_to(graph, last)
            options = replace(maker.options_for(plan, {FORWARD: graph}), etrecord=False, dump_delegates=False)
            binary = lower(serialize({FORWARD: graph}, maker.target, options), maker.target, options).binary
            return not self.runs or self._agrees(binary, graph, plan.precision, self._inputs(method))
        except PtekitError:
            return False

    def _agrees(self, binary: Binary, graph: Graph, precision: Precision, cases: Sequence[Tensors]) -> bool:
        least = _GROSS_DB if precision.is_quantized else Criteria().least_db(precision)
        least -= _NARROW_MARGIN_DB if precision.is_narrow_float else 0
        target = self.maker.target
        with running(simulator(graph, precision, target)) as simulate, closing(Session(binary, target)) as session:
            return all(are_close(simulate(inputs), session.run(inputs), least) for inputs in cases)

    def _inputs_of(self, name: str) -> list[Tensors]:
        method, most = self.maker.methods[name], self.maker.target.check_samples
        with running(FlatModule(method.captured.model), copy_weights=True) as eager:
            cases = [
                inputs
                for _, inputs, _ in probes(method.captured, eager, _FRESH_INPUTS, [], self._doubtful.get(name, ()))
            ]
        return cases + [sample.inputs for sample in islice(method.dataset or (), min(_SAMPLES, most))]


def _up_to(graph: Graph, last: int) -> Graph:
    """Cut the graph after an operation. The outputs are the computed tensors that the rest would have read."""
    graph = replace(graph.fork(), state=(), vanishing={})
    nodes = list(graph.module.graph.nodes)
    cut = next(
        index
        for index, node in enumerate(nodes)
        if (origin(node) or 0) > last or node.op == "output" or node.target is torch.ops.aten.copy_.default
    )
    computed = set(graph.module.graph.find_nodes(op="placeholder"))
    for node in nodes[:cut]:
        if origin(node) is not None or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    rest = set(nodes[cut:])
    live = [x for x in nodes[:cut] if x in computed and x.op != "placeholder" and not rest.isdisjoint(x.users)]
    outputs = []
    with graph.module.graph.inserting_before(nodes[cut]):
        for node in live:
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                outputs.append(
                    graph.module.graph.call_function(torch.view_as_real, (node,)) if value.is_complex() else node
                )
            elif is_dequantize(node):  # Quantization leaves its own nodes without a value.
                outputs.append(dynamic_source(node) or node)
            elif tensors_in(value):
                outputs += [user for user in node.users if user in rest]
    keep = set(outputs)
    nodes[-1].args = (tuple(dict.fromkeys(outputs)) or tuple(graph.module.graph.find_nodes(op="placeholder")[:1]),)
    for node in reversed(nodes[cut:-1]):
        if node not in keep:
            graph.module.graph.erase_node(node)
    return graph.fork()
