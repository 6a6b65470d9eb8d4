"""Quantize the linear layers' weights to 4 or 8 bits, and their inputs as they come.

This edits the graph itself. PT2E has no groups for XNNPACK, and takes many times as long on a language model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import getitem
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.ao.quantization.fx import _decomposed  # noqa: F401  It defines the operators.

from ptekit.errors import NothingToQuantizeError, PtekitError
from ptekit.graph import Graph
from ptekit.nodes import origin
from ptekit.quantize.embeddings import quantize_embeddings
from ptekit.quantize.equalization import gains_before_linears
from ptekit.quantize.exercise import Exercise, Key, input_powers, input_products, key_of, linear_layers, rounding_noise
from ptekit.quantize.grids import GROUP, Rounded, in_4_bits, in_8_bits
from ptekit.rewrites.editing import add_call, add_constant, scale_argument

if TYPE_CHECKING:
    from ptekit.quantize.tuning import Rounding

quantized = torch.ops.quantized_decomposed

# Smoothing may take an operation of its own, so it needs an input this many times as loud as most.
_OUTLIER = 8


@dataclass(frozen=True)
class Choice:
    """What a plan asks for. The operations are given by their origin marks."""

    bits: int
    widened: Collection[int]
    in_float: Collection[int]


class LinearQuantizer:
    """Serves all methods and all plans of a search, so that each weight is rounded once and stays one copy."""

    def __init__(self, graphs: Iterable[Graph], exercises: Sequence[Exercise]) -> None:
        self._exercises = exercises
        self._weights: dict[Key, Tensor] = {}
        self._users: dict[Key, set[int]] = defaultdict(set)
        for node, weight in (pair for graph in graphs for pair in linear_layers(graph.module).items()):
            self._weights[key_of(weight)] = weight
            self._users[key_of(weight)].add(origin(node) or 0)
        if not self._weights:
            raise NothingToQuantizeError("the model has no linear layer in float32 to quantize. Use another precision.")
        if not all(x.sum().isfinite() for x in self._weights.values()):
            raise PtekitError("a weight of the model holds NaN or infinity, which no scale can hold. Use -p fp32.")
        self._rounded: dict[tuple[Key, int], Rounded] = {}
        self._noise: dict[int, dict[tuple[Key, int], float]] = {}

    def quantize(self, graph: Graph, choice: Choice) -> Graph:
        graph = graph.fork()
        module = graph.module
        siblings: dict[tuple[fx.Node, Tensor | None], dict[fx.Node, Rounded]] = defaultdict(dict)
        for node, weight in linear_layers(module).items():
            if rounded := self._chosen(key_of(weight), choice):
                siblings[node.all_input_nodes[0], rounded.factors][node] = rounded
        for (_, factors), layers in siblings.items():
            source = _scaled_input(module, list(layers), factors)
            with module.graph.inserting_before(next(iter(layers))):
                shared = _quantized_input(source)
            for node, rounded in layers.items():
                with module.graph.inserting_before(node):
                    restored = module.graph.call_function(quantized.dequantize_per_tensor.tensor, shared)
                    node.args = (restored, _dequantized(module, rounded, node), *node.args[2:])
        module.graph.eliminate_dead_code()

        def as_its_layer(table: Tensor) -> Rounded | None:
            return self._chosen(key_of(table), choice) if key_of(table) in self._weights else in_8_bits(table)

        quantize_embeddings(module, choice.in_float, as_its_layer)
        return graph.fork()

    def roundings(self, choice: Choice) -> list[Rounding]:
        from ptekit.quantize.tuning import Rounding

        if choice.bits not in self._noise:
            widths = {key: sorted({self._narrowest(key, choice.bits), 8}) for key in self._weights}
            options = {key: [self._round(key, bits) for bits in own] for key, own in widths.items()}
            self._noise[choice.bits] = rounding_noise(self._exercises, options)
        chosen = ((key, self._chosen(key, choice)) for key in self._weights)
        noise = self._noise[choice.bits]
        return [Rounding(noise.get((key, x.bits), 0.0), frozenset(self._users[key])) for key, x in chosen if x]

    def _narrowest(self, key: Key, bits: int) -> int:
        return 8 if self._weights[key].shape[1] % GROUP else bits

    def _chosen(self, key: Key, choice: Choice) -> Rounded | None:
        if not self._users[key].isdisjoint(choice.in_float):
            return None
        return self._round(key, self._narrowest(key, choice.bits) if self._users[key].isdisjoint(choice.widened) else 8)

    def _round(self, key: Key, bits: int) -> Rounded:
        if (key, bits) not in self._rounded:
            if bits == 4:
                self._round_all_to_4_bits()
            else:
                self._rounded[key, bits] = replace(in_8_bits(self._smoothed(key)), factors=self._factors.get(key))
        return self._rounded[key, bits]

    def _round_all_to_4_bits(self) -> None:
        """Layers with the same input, as query, key and value, are rounded as one."""
        keys = dict.fromkeys(key for key in self._weights if self._narrowest(key, 4) == 4)
        for siblings, products in input_products(self._exercises, keys):
            weights, factors = list(map(self._smoothed, siblings)), self._factors.get(siblings[0])
            if factors is not None and products is not None:
                products = products * factors * factors[:, None]
            whole, rows = in_4_bits(torch.cat(weights), products), list(map(len, weights))
            for key, steps, scales in zip(siblings, whole.steps.split(rows), whole.scales.split(rows), strict=True):
                self._rounded[key, 4] = Rounded(steps.clone(), scales.clone(), 4, factors)

    def _smoothed(self, key: Key) -> Tensor:
        return self._weights[key] / self._factors[key] if key in self._factors else self._weights[key]

    @cached_property
    def _factors(self) -> dict[Key, Tensor]:
        """A loud input takes the range of its whole row, so it meets its weights halfway (SmoothQuant)."""
        found: dict[Key, Tensor] = {}
        for siblings, powers in input_powers(self._exercises, self._weights):
            if powers is not None and powers.max() > _OUTLIER**2 * powers.median() > 0:
                columns = sum(self._weights[key].square().sum(0) for key in siblings)
                ratios = _within_reach(columns) / _within_reach(powers)
                found |= dict.fromkeys(siblings, (ratios / ratios.median()) ** 0.25)
        return found


def _within_reach(powers: Any) -> Tensor:
    """One that is quiet on the data may be louder on other data."""
    return torch.clamp(powers / powers.median().clamp(min=1e-30), min=_OUTLIER**-2)


def _scaled_input(module: fx.GraphModule, layers: Sequence[fx.Node], factors: Tensor | None) -> fx.Node:
    """A norm that serves only these layers takes the factors into its own."""
    source = layers[0].all_input_nodes[0]
    if factors is None:
        return source
    positions = gains_before_linears(module, source) if len(source.users) == len(layers) else ()
    for position in positions:
        scale_argument(source, position, factors, axis=-1)
    if positions:
        return source
    return add_call(layers[0], torch.ops.aten.mul.Tensor, source, add_constant(module, factors, layers[0]))


def _quantized_input(x: fx.Node) -> tuple[Any, ...]:
    """Give the arguments that dequantize it. XNNPACK reads this pattern as a range for each row."""
    call, limits = x.graph.call_function, (-128, 127)
    found = call(quantized.choose_qparams.tensor, (x, *limits, 2.0**-12, torch.int8))
    encoding: Any = (*(call(getitem, (found, index)) for index in range(2)), *limits, torch.int8)
    return call(quantized.quantize_per_tensor.tensor, (x, *encoding)), *encoding


def _dequantized(module: fx.GraphModule, rounded: Rounded, layer: fx.Node) -> fx.Node:
    scales = rounded.scales if rounded.bits == 4 else rounded.scales[:, 0]
    stored = [
        add_constant(module, x, layer) for x in (rounded.steps, scales, torch.zeros_like(scales, dtype=torch.int8))
    ]
    if rounded.bits == 4:
        operator, settings = quantized.dequantize_per_channel_group.default, (-8, 7, torch.int8, GROUP, torch.float32)
    else:
        operator, settings = quantized.dequantize_per_channel.default, (0, -127, 127, torch.int8)  # type: ignore[assignment]
    return module.graph.call_function(operator, (*stored, *settings))
