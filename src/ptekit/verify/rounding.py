"""Measure what the model itself loses to rounding, by running its captured graph again in float64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from ptekit.graph import Graph
from ptekit.isolation import borrowed, running
from ptekit.tensors import Tensors, fresh_copies
from ptekit.verify.compare import Trial, powers
from ptekit.verify.ties import with_other_ties

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_DISTURBANCE = 1024


def with_rounding_loss(trials: Sequence[Trial], graph: Graph) -> list[Trial]:
    """Give each trial its yardstick.

    That is the gap between two runs of the graph, not between the graph and eager, which would excuse a wrong capture.
    """
    narrow, again = _run(graph, trials), _run(graph, trials[:1])
    if any(
        powers(a, b)[1].any()
        for first, second in zip(narrow, again, strict=False)
        for a, b in zip(first, second, strict=True)
    ):
        return list(trials)  # The model is random, and that is not rounding.
    try:
        with borrowed(graph.module):
            wide = [_InFloat64(graph.module).run(*fresh_copies(trial.inputs)) for trial in trials]
        with borrowed(graph.module):
            shaken = [_Shaken(graph.module).run(*fresh_copies(trial.inputs)) for trial in trials]
    except RuntimeError:
        return list(trials)  # An operator has no float64 kernel, so nothing is excused.
    return [
        replace(trial, tolerated=tuple(map(_shifted, trial.expected, *runs)))
        for trial, *runs in zip(trials, narrow, wide, shaken, strict=True)
    ]


def _run(graph: Graph, trials: Sequence[Trial]) -> list[Tensors]:
    with running(graph.module) as run:
        return [run(trial.inputs) for trial in trials]


def _shifted(expected: Tensor, rounded: Tensor, exact: Tensor, shaken: Tensor) -> Tensor:
    if not expected.shape == rounded.shape == exact.shape or expected.is_complex():
        return expected
    if not expected.is_floating_point():
        return torch.where(exact == rounded, expected, exact)
    # Some operators mean something else in float64. A gap that no small disturbance comes near is not rounding.
    is_rounding = shaken.shape != rounded.shape or powers(rounded, exact)[1].sum() <= powers(rounded, shaken)[1].sum()
    return expected + (exact - rounded) if is_rounding else expected


class _Shaken(fx.Interpreter):
    """Disturbs every operand by much more than rounding would."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._generator = torch.Generator().manual_seed(0)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not torch.ops.aten.copy_.default:
            args = map_aggregate(args, self._disturbed)
        return super().call_function(target, args, kwargs)

    def _disturbed(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        noise = torch.empty(value.shape, dtype=value.dtype).uniform_(-1, 1, generator=self._generator)
        return value + value.nan_to_num(0, 0, 0) * noise * min(_DISTURBANCE * torch.finfo(value.dtype).eps, 0.05)


class _InFloat64(fx.Interpreter):
    """Widens each weight as it is used, so that memory does not triple."""

    def run_node(self, n: fx.Node) -> Any:
        first = self.env.get(n.all_input_nodes[0]) if n.all_input_nodes else None
        return with_other_ties(n, first, super().run_node(n))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not torch.ops.aten.copy_.default:
            args, kwargs = map_aggregate((args, kwargs), _widened)
        return super().call_function(target, args, kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value
