"""Run the float graph forward and backward on the data, once, for all that calibration and the search need of it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ptekit.errors import explained
from ptekit.graph import Graph
from ptekit.isolation import borrowed
from ptekit.nodes import origin
from ptekit.quantize.channels import by_channel, has_rows
from ptekit.quantize.compensation import MOST_INPUTS, Covariance
from ptekit.quantize.histogram import Histogram
from ptekit.rewrites.editing import value_of
from ptekit.tensors import Tensors, fresh_copies
from ptekit.upstream.torch_internals import holds_a_graph

# A confident prediction has almost no gradient, so that at 1 a few doubtful samples would decide every range.
TEMPERATURE = 2.0
# A channel this far below its output's power counts as an output of its own.
_QUIET_SHARE = 0.02


@dataclass
class LayerMoments:
    """Sums over the calls of a layer. They are by input channel, but for `importance`."""

    calls: int = 0
    mean: Any = 0
    square: Any = 0
    importance: Any = 0
    """The squared gradients of each output channel."""
    covariance: Covariance = field(default_factory=Covariance)
    compensated: dict[tuple[int, float], Tensor] = field(default_factory=dict)
    """The weight as it was rounded by that covariance, which is slow to repeat, for each grid."""


class Survey:
    def __init__(
        self, graph: Graph, samples: Iterable[Tensors], *, is_classifier: bool, weight_bits: int | None = None
    ) -> None:
        """With `weight_bits`, it also gathers what is needed to round weights well."""
        self._most_inputs = MOST_INPUTS.get(weight_bits or 0, 0)
        self.layers: dict[int, LayerMoments] = defaultdict(LayerMoments)
        """By origin mark."""
        self._histograms: dict[fx.Node, Histogram] = defaultdict(Histogram)
        self._first_values: dict[int, list[tuple[Tensor, fx.Node]]] = defaultdict(list)
        generator = torch.Generator().manual_seed(0)
        with borrowed(graph.module), explained("the model does not run on a sample of the data"):
            for number, inputs in enumerate(samples):
                with torch.enable_grad():
                    (run := _Recorded(graph.module)).run(*fresh_copies(inputs))
                    gradients = run.gradients(generator, is_classifier)
                self._add(run.values, gradients)
                if number == 0:
                    self.first_inputs = inputs
                    for node, x in run.values.items():
                        self._first_values[x.numel()].append((_digest(x), node))

    def histogram_of(self, x: Tensor) -> Histogram | None:
        """Recognise a tensor by its values on `first_inputs`, since a vendor's passes rename and replace nodes."""
        digest = _digest(x)
        alike = [
            node
            for other, node in self._first_values[x.numel()]
            if torch.allclose(digest, other, rtol=1e-4, atol=1e-5 * float(other[-1]))
        ]
        histograms = [self._histograms[node] for node in alike]
        # Two tensors may agree on this sample alone, as those before and after a clamp do.
        return histograms[0] if len({(own.low, own.high) for own in histograms}) == 1 else None

    def _add(self, values: dict[fx.Node, Tensor], gradients: dict[fx.Node, Tensor | None]) -> None:
        for node, x in values.items():
            self._histograms[node].add(x.detach(), gradients.get(node))
            is_known = has_rows(node) and node.args[0] in values and value_of(node.args[1]).ndim > 1
            if is_known and (number := origin(node)) is not None:
                moments, inputs = self.layers[number], by_channel(node, values[node.all_input_nodes[0]].detach())
                moments.calls += 1
                moments.covariance.add(node, values[node.all_input_nodes[0]].detach(), self._most_inputs)
                moments.mean += inputs.mean(1)
                moments.square += inputs.square().mean(1)
                if (gradient := gradients.get(node)) is not None:
                    moments.importance += by_channel(node, gradient).square().sum(1)


def _digest(x: Tensor) -> Tensor:
    """Whatever the order of the elements."""
    x = x.detach().float().nan_to_num(0, 0, 0)
    return torch.stack([x.mean(), x.abs().mean(), *x.aminmax(), x.norm() / x.numel() ** 0.5]).double()


def random_direction(output: Tensor, temperature: float | None, generator: torch.Generator) -> Tensor:
    """On average, the squared gradients along it weigh an error by what it costs.

    For class scores, which have a `temperature`, that is the divergence of the probabilities, and otherwise the noise
    against the signal.
    """
    noise, output = torch.randn(output.shape, generator=generator).sign(), output.detach().float().nan_to_num(0, 0, 0)
    if temperature and output.min() < 0:
        chances = (output / temperature).softmax(-1)
        noise = noise * chances.sqrt()
        return (noise - chances * noise.sum(-1, keepdim=True)) * math.sqrt(output.shape[-1] / output.numel())
    power = output.square().mean()
    for axis in {min(1, output.ndim - 1), output.ndim - 1} if output.ndim > 1 else ():
        if output.numel() >= 8 * output.shape[axis]:
            own = output.square().mean([other for other in range(output.ndim) if other != axis], keepdim=True)
            power = torch.where(own > 1e-8 * power, torch.minimum(power, own / _QUIET_SHARE), power)
    return noise * (power * output.numel()).clamp(min=1e-30).rsqrt()


class _Recorded(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.values: dict[fx.Node, Tensor] = {}

    def run_node(self, n: fx.Node) -> Any:
        if n.target is torch.ops.aten.copy_.default:
            state, new = self.fetch_args_kwargs_from_env(n)[0]
            return state.data.copy_(new.detach())
        with torch.set_grad_enabled(not holds_a_graph(n)):  # Differentiating a loop would compile it.
            value = super().run_node(n)
        if n.op != "get_attr" and isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            value = self.values[n] = value if value.requires_grad else value.detach().clone().requires_grad_()
        return value

    def gradients(self, generator: torch.Generator, is_classifier: bool) -> dict[fx.Node, Tensor | None]:
        results = self.graph.output_node().all_input_nodes
        ends = {end: is_classifier and end is results[0] for result in results for end in self._last_floats(result)}
        outputs = [self.values[end] for end in ends]
        temperatures = (TEMPERATURE if is_scores else None for is_scores in ends.values())
        seeds = [random_direction(x, own, generator).to(x.dtype) for x, own in zip(outputs, temperatures, strict=True)]
        with suppress(RuntimeError):  # An operator has no derivative, so all values count alike.
            found = torch.autograd.grad(outputs, list(self.values.values()), seeds, allow_unused=True)
            return dict(zip(self.values, found, strict=True))
        return {}

    def _last_floats(self, result: fx.Node) -> Iterator[fx.Node]:
        """An index is as right as the scores that it was chosen by."""
        pending, seen = [result], set()
        while pending:
            if (node := pending.pop()) in self.values:
                yield node
            elif node not in seen:
                seen.add(node)
                pending += node.all_input_nodes
