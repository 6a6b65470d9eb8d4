"""Post-training quantization with torchao's PT2E and whichever quantizer the target offers."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import fx

from ptekit.data import Dataset
from ptekit.errors import NothingToQuantizeError, explained
from ptekit.graph import Graph
from ptekit.nodes import is_dequantize, is_layer, origin, restore_origins
from ptekit.precision import Precision
from ptekit.quantize.bias import make_room_for_biases, separate_biases
from ptekit.quantize.dynamic import round_for_each_convolution
from ptekit.quantize.embeddings import large_tables, quantize_embeddings
from ptekit.quantize.hiding import hide, reveal
from ptekit.quantize.survey import Survey
from ptekit.rewrites.editing import constant_value
from ptekit.targets.base import Target
from ptekit.tensors import Tensors, fresh_copies

if TYPE_CHECKING:
    from torchao.quantization.pt2e.quantizer import Quantizer

    from ptekit.quantize.tuning import Rounding


def calibration_inputs(graph: Graph, dataset: Dataset | None) -> Iterable[Tensors]:
    """With no data, one call still has to show the observers the weights."""
    if dataset is None:
        return [graph.example]
    return (sample.inputs for sample in dataset.for_tuning())


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    roundings: Sequence[Rounding] = ()
    """Known only after a survey."""


def quantize(
    graph: Graph,
    target: Target,
    precision: Precision,
    calibration: Iterable[Tensors],
    quantizer: Quantizer | None = None,
    keep_float: Collection[int] = (),
    widened: Collection[int] = (),
    survey: Survey | None = None,
) -> Quantized:
    """`keep_float` and `widened` have origin marks. With no `survey`, the observers find the ranges."""
    from ptekit.quantize.mixing import MixedQuantizer
    from ptekit.quantize.tuning import tune

    roundings: Sequence[Rounding] = ()
    with explained(f"{precision} quantization failed", "Use another precision."), target.in_process():
        chosen = quantizer or target.quantizer(precision)
        if widened and (widening := target.widening(precision)):
            if not widening.precision.needs_calibration:  # Only layers have dynamic ranges, and fuse nothing.
                layers = {origin(node) for node in graph.module.graph.nodes if is_layer(node)}
                keep_float = {*keep_float, *(number for number in widened if number not in layers)}
            chosen = MixedQuantizer(chosen, target.quantizer(widening.precision), widened)
        observed = prepare(graph, chosen, keep_float)
        if survey:
            observe_weights(observed)
            roundings = tune(observed, survey, calibration)
        else:
            for inputs in calibration:
                observed(*fresh_copies(inputs))
    has_tables = quantizer is None and bool(large_tables(graph.module))
    converted = convert(graph, observed, target, precision, may_be_float=has_tables)
    if quantizer is None:
        quantize_embeddings(converted.module, keep_float)
    return Quantized(converted.fork(), roundings)


def prepare(
    graph: Graph, quantizer: Quantizer, keep_float: Collection[int] = (), *, training: bool = False
) -> fx.GraphModule:
    """Give a copy with observers, or for training with fake quantization."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

    module = graph.fork().module
    # Some quantizers write into the tensors, and the parameters are the user's own.
    for node in module.graph.find_nodes(op="get_attr"):
        setattr(module, node.target, copy.deepcopy(getattr(module, node.target)))
    if not training:
        separate_biases(module)
    hide(module, keep_float)
    observed: fx.GraphModule = (prepare_qat_pt2e if training else prepare_pt2e)(module, quantizer)
    return observed


def observe_weights(observed: fx.GraphModule) -> None:
    """For a graph whose observers do not see a whole call."""
    for node in observed.graph.find_nodes(op="call_module"):
        if (weight := constant_value(observed, node.args[0])) is not None:
            observed.get_submodule(node.target)(weight)


def convert(
    graph: Graph, observed: fx.GraphModule, target: Target, precision: Precision, *, may_be_float: bool = False
) -> Graph:
    """Use up what `prepare` made of `graph`."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    with explained(f"{precision} quantization failed", "Use another precision."), target.in_process():
        for name in graph.state:
            getattr(observed, name).copy_(getattr(graph.module, name))
        make_room_for_biases(observed)
        converted = convert_pt2e(observed, fold_quantize=target.folds_quantize)
    if not may_be_float and not any(map(is_dequantize, converted.graph.nodes)):
        raise NothingToQuantizeError(
            f"the model has no operation that {target} runs in {precision}. Use another precision."
        )
    round_for_each_convolution(converted.graph)
    reveal(converted)
    restore_origins(converted.graph)
    return replace(graph, module=converted).fork()
