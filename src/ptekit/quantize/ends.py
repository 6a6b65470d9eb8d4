"""Prepare a quantized graph for integer inputs and outputs: each float at its ends passes through one conversion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from ptekit.errors import PtekitError
from ptekit.graph import Graph
from ptekit.integer_io import Encoding, IntegerIo
from ptekit.isolation import running
from ptekit.tensors import Tensors, dtype_name

_QUANTIZE, _DEQUANTIZE = (
    "quantized_decomposed.quantize_per_tensor.default",
    "quantized_decomposed.dequantize_per_tensor.default",
)


def integer_ends(graph: Graph, samples: Callable[[], Iterable[Tensors]] | None) -> tuple[Graph, IntegerIo]:
    """The graph still takes and gives floats, so that it can be simulated. Lowering cuts those conversions off."""
    graph = graph.fork()
    nodes = graph.module.graph
    inputs = {i: x for i, x in enumerate(nodes.find_nodes(op="placeholder")) if graph.example[i].is_floating_point()}
    with running(graph.module) as run:
        float_outputs = [i for i, x in enumerate(run(graph.example)) if x.is_floating_point()]
    # A quantizer leaves an end in float where the operation there has no integer form.
    bare_inputs = [i for i, node in inputs.items() if not _is_only_quantized(node)]
    bare_outputs = [i for i in float_outputs if str(_results(nodes)[i].target) != _DEQUANTIZE]
    if bare_inputs or bare_outputs:
        if samples is None:
            raise PtekitError("an input or output of the model is not quantized. Pass --data, to find its range.")
        _add_conversions(graph, bare_inputs, bare_outputs, samples())
    for node in inputs.values():
        first, *twins = sorted(node.users)
        for twin in twins:
            twin.replace_all_uses_with(first)
            nodes.erase_node(twin)
    integer_io = IntegerIo(
        {index: _encoding(next(iter(node.users))) for index, node in inputs.items()},
        {index: _encoding(_results(nodes)[index]) for index in float_outputs},
    )
    return graph.fork(), integer_io


def _results(nodes: fx.Graph) -> Any:
    return nodes.output_node().args[0]


def _is_only_quantized(node: fx.Node) -> bool:
    return {str(user.target) for user in node.users} == {_QUANTIZE} and len({x.args[1:] for x in node.users}) == 1


def _encoding(conversion: fx.Node) -> Encoding:
    scale, zero_point, low, high, dtype = conversion.args[1:6]
    assert isinstance(dtype, torch.dtype)
    # torch has no quantization to uint16, so quantizers write it as int32.
    name = "uint16" if (dtype, low, high) == (torch.int32, 0, 65535) else dtype_name(dtype)
    return Encoding(name, scale, zero_point, low, high)  # type: ignore[arg-type]


def _add_conversions(graph: Graph, inputs: Sequence[int], outputs: Sequence[int], samples: Iterable[Tensors]) -> None:
    from torchao.quantization.pt2e import MinMaxObserver

    nodes, operators = graph.module.graph, torch.ops.quantized_decomposed
    model = next((x for x in nodes.nodes if str(x.target) == _QUANTIZE and x.args[0].op != "get_attr"), None)
    low, high, dtype = model.args[3:6] if model else (-128, 127, torch.int8)
    observers = [MinMaxObserver(dtype=dtype, quant_min=low, quant_max=high) for _ in (*inputs, *outputs)]
    with running(graph.module) as run:
        for sample in samples:
            results = run(sample) if outputs else ()
            for observer, x in zip(
                observers, [*(sample[i] for i in inputs), *(results[i] for i in outputs)], strict=True
            ):
                observer(x[x.isfinite()])

    def converted(source: fx.Node) -> fx.Node:
        scale, zero_point = observers.pop(0).calculate_qparams()
        parameters = float(scale), int(zero_point), low, high, dtype
        steps = nodes.call_function(operators.quantize_per_tensor.default, (source, *parameters))
        return nodes.call_function(operators.dequantize_per_tensor.default, (steps, *parameters))

    placeholders = nodes.find_nodes(op="placeholder")
    for index in inputs:
        users = list(placeholders[index].users)
        with nodes.inserting_before(placeholders[-1].next):
            rounded = converted(placeholders[index])
        for user in users:
            user.replace_input_with(placeholders[index], rounded)
    with nodes.inserting_before(nodes.output_node()):
        nodes.output_node().args = (tuple(converted(x) if i in outputs else x for i, x in enumerate(_results(nodes))),)
