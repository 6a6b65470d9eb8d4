"""Calibrate from a survey: set each range, cancel the bias of rounded weights, and estimate each rounding's cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx

from ptekit.isolation import borrowed
from ptekit.nodes import origin, state_writes
from ptekit.quantize.bias import make_room_for_biases
from ptekit.quantize.channels import has_rows
from ptekit.quantize.compensation import compensated, row_noise
from ptekit.quantize.histogram import Histogram
from ptekit.quantize.survey import LayerMoments, Survey
from ptekit.rewrites.editing import constant_value, owned_constant
from ptekit.tensors import Tensors, fresh_copies
from ptekit.upstream.observers import set_range, takes_a_range, weight_grid

_SYMMETRIC = torch.per_tensor_symmetric
# With more bits, rounding costs too little to be worth clipping or making up for.
_MOST_LEVELS = 256


@dataclass(frozen=True)
class Rounding:
    """One tensor's or one weight's."""

    noise: float
    """An estimate, in the survey's units."""
    operations: frozenset[int]
    """The origin marks of those that ask for it."""


def tune(observed: fx.GraphModule, survey: Survey, samples: Iterable[Tensors]) -> list[Rounding]:
    """For a graph whose weights have been observed.

    `samples` are run only for tensors that the survey does not know, such as those of a vendor's decomposition.
    """
    has_state = bool(state_writes(observed.graph))
    with borrowed(observed) if has_state else nullcontext():
        (first := _Recognising(observed, survey)).run(*fresh_copies(survey.first_inputs))
    users: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in first.histograms:
        users[observed.get_submodule(str(node.target))].append(node)
    # No gradient shows what a value means to later calls, so with state the observers find the ranges.
    unknown = {x for x, nodes in users.items() if has_state or not _is_known(x, [first.histograms[n] for n in nodes])}
    for inputs in samples if any(map(_learns, unknown)) else ():
        _Observing(observed, unknown).run(*fresh_copies(inputs))
    groups, roundings = _fused_groups(observed.graph), []
    for observer, nodes in users.items():
        known = list(dict.fromkeys(filter(None, map(first.histograms.get, nodes))))
        if observer not in unknown and takes_a_range(observer):
            ranges = [_range(observer, histogram) for histogram in known]
            set_range(observer, min(low for low, _ in ranges), max(high for _, high in ranges))
        neighbours = {other for node in nodes for other in _askers(node)}
        roundings.append(Rounding(sum(_noise(observer, own) for own in known), _marks(neighbours, groups)))
    make_room_for_biases(observed)
    return [*roundings, *(Rounding(noise, _marks([x], groups)) for x, noise in _correct_layers(observed, survey))]


def _learns(observer: Any) -> bool:
    return hasattr(observer, "min_val") and not observer.is_dynamic


def _is_known(observer: Any, histograms: list[Histogram | None]) -> bool:
    return takes_a_range(observer) and all(histograms)


def _levels(observer: Any) -> int:
    return int(observer.quant_max - observer.quant_min + 1)


def _range(observer: Any, histogram: Histogram) -> tuple[float, float]:
    if (levels := _levels(observer)) > _MOST_LEVELS:
        return histogram.low * histogram.room, histogram.high * histogram.room
    return histogram.best_range(levels, observer.qscheme == _SYMMETRIC)


def _noise(observer: Any, histogram: Histogram) -> float:
    if observer.dtype.is_floating_point:
        return 0.0
    if observer.is_dynamic:  # Each call gets its own range, which is seldom more than a quarter of the widest.
        return histogram.noise(histogram.low, histogram.high, (histogram.high - histogram.low) / 255 / 4)
    scale, zero = (float(x.max()) for x in observer.calculate_qparams())
    return histogram.noise((observer.quant_min - zero) * scale, (observer.quant_max - zero) * scale, scale)


def _correct_layers(observed: fx.GraphModule, survey: Survey) -> Iterator[tuple[fx.Node, float]]:
    """Rounded weights shift each channel by their error times the mean input. Take that off the bias."""
    for layer in filter(has_rows, observed.graph.nodes):
        moments, source = survey.layers.get(origin(layer) or 0), layer.args[1]
        if origin(layer) is None or not moments or source.op != "call_module":
            continue
        weight = constant_value(observed, source.args[0])
        if weight is None or not _fits(weight, moments.mean):
            continue
        observer: Any = observed.get_submodule(source.target)
        if (to_grid := weight_grid(observer)) is None:
            continue
        error, share = to_grid(weight) - weight, 1.0
        if (levels := _levels(observer)) <= _MOST_LEVELS and len(source.users) == len(source.args[0].users) == 1:
            share = _compensate(weight, moments, to_grid, levels, error)
        mean, square = moments.mean / moments.calls, moments.square / moments.calls
        shift, noise = _rows_times(error, mean), _rows_times(error.square(), (square - mean.square()).clamp(min=0))
        noise *= share
        if (bias := _own_bias(observed, layer)) is not None and shift.isfinite().all():
            bias.sub_(shift)
        else:
            noise += shift.square()
        yield layer, float((noise * moments.importance).sum()) / moments.calls


def _compensate(
    weight: Tensor, moments: LayerMoments, to_grid: Callable[[Tensor], Tensor], levels: int, error: Tensor
) -> float:
    """Write better rounded values into `weight`, and their `error`. Give the output's noise over that error's own."""
    covariances = moments.covariance.matrices()
    if covariances is None or covariances.shape[1] != weight[0].numel():
        return 1.0
    grid = levels, float(error.double().square().sum())  # The plain rounding's error tells one grid from another.
    if grid not in moments.compensated:
        try:
            moments.compensated[grid] = compensated(weight, covariances, to_grid)
        except torch.linalg.LinAlgError:  # The data has NaN or infinity.
            return 1.0
    error.copy_(to_grid(moments.compensated[grid]) - weight)
    weight.add_(error)
    rows = error.reshape(len(covariances), -1, covariances.shape[1])
    apart = (rows.square() * covariances.diagonal(dim1=1, dim2=2).unsqueeze(1)).sum()
    return float(row_noise(rows, covariances).sum() / apart.clamp(min=1e-30))


def _fits(weight: Tensor, mean: Tensor) -> bool:
    """A vendor's pass may have made another layer of it."""
    groups, rest = divmod(len(mean), weight.shape[1]) if weight.ndim > 1 else (0, 1)
    return not rest and not len(weight) % groups


def _rows_times(weight: Tensor, by_input: Tensor) -> Tensor:
    groups = by_input.reshape(-1, 1, weight.shape[1])
    return (weight.reshape(len(groups), -1, weight.shape[1], weight[0, 0].numel()).sum(-1) * groups).sum(-1).flatten()


def _own_bias(observed: fx.GraphModule, layer: fx.Node) -> Tensor | None:
    source: Any = layer.args[2] if len(layer.args) > 2 else None
    source = source.args[0] if source and source.op == "call_module" else source
    return owned_constant(observed, source)


def _annotation(node: fx.Node) -> Any:
    return node.meta.get("quantization_annotation")


def _askers(observer: fx.Node) -> Iterator[fx.Node]:
    source = observer.all_input_nodes[0]
    if getattr(_annotation(source), "output_qspec", None):
        yield source
    yield from (user for user in observer.users if any(getattr(_annotation(user), "input_qspec_map", {}).values()))


def _fused_groups(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """Quantized operations with no observer between them, such as a layer and its ReLU, widen together."""
    marked = {node for node in graph.nodes if node.op == "call_function" and _annotation(node)}
    links = nx.Graph(
        (node, user)
        for node in marked
        for user in (node, *node.users)
        if user is node or (user in marked and not _annotation(node).output_qspec)
    )
    return {node: group for group in nx.connected_components(links) for node in group}


def _marks(nodes: Iterable[fx.Node], groups: dict[fx.Node, set[fx.Node]]) -> frozenset[int]:
    return frozenset(mark for node in nodes for x in groups.get(node, ()) if (mark := origin(x)) is not None)


class _Observing(fx.Interpreter):
    """Runs only some of the observers."""

    def __init__(self, module: fx.GraphModule, observers: set[Any]) -> None:
        super().__init__(module)
        self._observers = observers

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_module(target, args, kwargs) if self.fetch_attr(target) in self._observers else args[0]


class _Recognising(_Observing):
    def __init__(self, module: fx.GraphModule, survey: Survey) -> None:
        super().__init__(module, set())
        self._survey = survey
        self.histograms: dict[fx.Node, Histogram | None] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.op == "call_module" and constant_value(self.module, n.args[0]) is None:  # type: ignore[arg-type]
            is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
            self.histograms[n] = self._survey.histogram_of(value) if is_float else None
        return value
