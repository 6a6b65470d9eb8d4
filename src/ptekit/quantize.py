"""Post-training quantization with torchao's PT2E and whichever quantizer the target offers."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from torch import fx

from ptekit.capture.graph import Graph
from ptekit.capture.names import node_refs, operator_name
from ptekit.data import Dataset
from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.plan import Plan
from ptekit.targets.base import Target
from ptekit.tensors import Tensors, fresh_copies

if TYPE_CHECKING:
    from torchao.quantization.pt2e.quantizer import Quantizer

CALIBRATION_SAMPLES = 128


def calibration_inputs(graph: Graph, dataset: Dataset | None) -> Iterable[Tensors]:
    """With no data, one call still has to show the observers the weights."""
    if dataset is None:
        return [graph.example]
    return (sample.inputs for sample in islice(dataset.from_the_end(), CALIBRATION_SAMPLES))


def quantize(
    graph: Graph, target: Target, plan: Plan, calibration: Iterable[Tensors], quantizer: Quantizer | None = None
) -> Graph:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    if quantizer is not None and plan.keep_float:
        raise PtekitError("a plan's keep_float does not reach your own quantizer. Configure the quantizer instead.")
    module = graph.fork().module
    # Some quantizers write into the tensors, and the parameters are the user's own.
    for node in module.graph.find_nodes(op="get_attr"):
        setattr(module, node.target, copy.deepcopy(getattr(module, node.target)))
    with explained(f"{plan.precision} quantization failed", "Use a float precision."), target.quantizing():
        observed = prepare_pt2e(module, quantizer or target.quantizer(plan.precision, _float_nodes(module, plan)))
        for inputs in calibration:
            observed(*fresh_copies(inputs))
        for name in graph.state:
            getattr(observed, name).copy_(getattr(graph.module, name))
        converted = convert_pt2e(observed, fold_quantize=target.folds_quantize)
    if not any("dequantize" in operator_name(node) for node in converted.graph.nodes if node.op == "call_function"):
        raise PtekitError(f"the model has no operation that {target} runs in {plan.precision}. Use a float precision.")
    return replace(graph, module=converted).fork()


def _float_nodes(module: fx.GraphModule, plan: Plan) -> frozenset[str]:
    nodes = node_refs(module.graph) if plan.keep_float else {}
    for ref in plan.keep_float:
        if ref not in nodes:
            nearest = did_you_mean(str(ref), map(str, nodes))
            raise PtekitError(f"the plan keeps {ref} in float, but the model has no such operation. {nearest}")
    return frozenset(nodes[ref].name for ref in plan.keep_float)
