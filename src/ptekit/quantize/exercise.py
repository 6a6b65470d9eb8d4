"""Run a float graph on samples, to learn how to round its linear layers and what that costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from ptekit.data import Dataset
from ptekit.errors import explained
from ptekit.graph import Graph
from ptekit.isolation import borrowed
from ptekit.nodes import state_writes
from ptekit.quantize.grids import Rounded
from ptekit.quantize.simulation import rounded_by_row
from ptekit.quantize.survey import TEMPERATURE, random_direction
from ptekit.rewrites.editing import constant_value
from ptekit.tensors import fresh_copies
from ptekit.upstream.torch_internals import holds_a_graph

aten = torch.ops.aten

_MOST_WEIGHED = 32
_LONGEST_ROW = 16384  # Its products take 1 GB.

Calls = Callable[[], Iterable[Sequence[Any]]]
Key = tuple[int, torch.Size]
Sums = Iterator[tuple[list[Key], Tensor | None]]
"""The weights that have the same inputs, each group with a sum over those if the data gave one."""


@dataclass(frozen=True)
class Exercise:
    module: fx.GraphModule
    for_rounding: Calls
    for_weighing: Calls
    temperature: float | None
    """Given if the first output holds the scores of classes."""

    @classmethod
    def on_data(cls, graph: Graph, dataset: Dataset) -> Exercise:
        def calls(most: int | None = None) -> Iterator[Sequence[Any]]:
            return (fresh_copies(sample.inputs) for sample in islice(dataset.for_tuning(), most))

        return cls(graph.module, calls, partial(calls, _MOST_WEIGHED), TEMPERATURE if dataset.reader.classes else None)


def key_of(weight: Tensor) -> Key:
    """It is the same in every copy of a graph, and in every method."""
    return weight.data_ptr(), weight.shape


def linear_layers(module: fx.GraphModule) -> dict[fx.Node, Tensor]:
    """Give those that can be quantized, with their weights."""
    weights = {x: constant_value(module, x.args[1]) for x in module.graph.nodes if x.target is aten.linear.default}
    return {
        node: x
        for node, x in weights.items()
        if x is not None and x.ndim == 2 and x.numel() and x.dtype == torch.float32
    }


def input_powers(exercises: Sequence[Exercise], keys: Collection[Key]) -> Sums:
    """Each input's sum of squares, on the few calls that are for weighing."""
    return _summed([(x.module, x.for_weighing) for x in exercises], keys, lambda rows: rows.square().sum(0))


def input_products(exercises: Sequence[Exercise], keys: Collection[Key]) -> Sums:
    return _summed([(x.module, x.for_rounding) for x in exercises], keys, lambda rows: rows.T @ rows)


def _summed(
    runs: Sequence[tuple[fx.GraphModule, Calls]], keys: Collection[Key], measure: Callable[[Tensor], Tensor]
) -> Sums:
    sums: dict[fx.Node, Tensor] = {}
    sources: dict[Key, list[fx.Node]] = {key: [] for key in keys}

    def add(source: fx.Node, x: Tensor, *_: Any) -> None:
        own = measure(x.reshape(-1, x.shape[-1]))
        sums[source] = sums[source].add_(own) if source in sums else own

    for module, calls in runs:
        watched = {}
        for node, weight in linear_layers(module).items():
            if key_of(weight) in keys and weight.shape[1] <= _LONGEST_ROW:
                sources[key_of(weight)].append(source := node.all_input_nodes[0])
                watched[source] = partial(add, source)
        for _ in _Watched(module, watched, stops_early=True).runs(calls) if watched else ():
            pass
    siblings: dict[Any, list[Key]] = defaultdict(list)
    for key, own in sources.items():
        siblings[tuple(own) or key].append(key)
    for group in siblings.values():
        known = [sums[source] for source in sources[group[0]] if source in sums]
        total = sum(known[1:], known[0]) if known else None
        yield group, total if total is not None and 0 < total.abs().max() < torch.inf else None


def rounding_noise(
    exercises: Sequence[Exercise], options: Mapping[Key, Sequence[Rounded]]
) -> dict[tuple[Key, int], float]:
    """Estimate what each rounding of each weight costs, by its key and bits: each row's error along the gradient."""
    noise: dict[tuple[Key, int], float] = defaultdict(float)
    generator = torch.Generator().manual_seed(0)

    def weigh(weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        exact = (x * (gradient @ weight)).sum(-1)
        for own in options[key_of(weight)]:
            rounded = rounded_by_row(x if own.factors is None else x * own.factors)
            moved = (rounded * (gradient @ own.values())).sum(-1) - exact
            noise[key_of(weight), own.bits] += float(moved.square().nan_to_num(0, 0).sum())

    def follow(weight: Tensor, result: Tensor, x: Tensor, *_: Any) -> None:
        result.requires_grad_().register_hook(partial(weigh, weight, x.detach()))

    for exercise in exercises:
        watched = {node: partial(follow, weight) for node, weight in linear_layers(exercise.module).items()}
        for outputs in _Watched(exercise.module, watched, with_gradients=True).runs(exercise.for_weighing):
            ends = {x: None if index else exercise.temperature for index, x in enumerate(outputs) if x.requires_grad}
            with explained("the sensitivity of the layers cannot be measured", "Use -p int8-dynamic, or --plan."):
                torch.autograd.backward(list(ends), [random_direction(*end, generator) for end in ends.items()])
    return noise


class _Watched(fx.Interpreter):
    """Each watcher gets its node's result, and then its arguments."""

    def __init__(
        self,
        module: fx.GraphModule,
        watchers: Mapping[fx.Node, Callable[..., None]],
        *,
        stops_early: bool = False,
        with_gradients: bool = False,
    ) -> None:
        super().__init__(module)
        self._watchers, self._with_gradients = watchers, with_gradients
        self._has_state = bool(state_writes(module.graph))
        # What follows the last is often the largest layer of all.
        self._last = max(watchers) if stops_early and not self._has_state else module.graph.output_node()

    def runs(self, calls: Calls) -> Iterator[Any]:
        with borrowed(self.module) if self._has_state else nullcontext():
            for inputs in calls():
                with explained("the model does not run on a sample of the data"):
                    outputs = self.run(*inputs)
                yield outputs

    def run_node(self, n: fx.Node) -> Any:
        if n > self._last:
            return ()
        # No gradient is to reach an earlier call through its state, and differentiating a loop would compile it.
        with torch.set_grad_enabled(
            self._with_gradients and not holds_a_graph(n) and n.target is not aten.copy_.default
        ):
            value = super().run_node(n)
        if n in self._watchers:
            self._watchers[n](value, *self.fetch_args_kwargs_from_env(n)[0])
        return value
