"""Refuse a model whose Python takes another path at some size or on some later call, if that changes its results."""

from __future__ import annotations

import time
from contextlib import suppress

import numpy as np
import torch

from ptekit.capture import Captured
from ptekit.capture.flat import FlatModule
from ptekit.errors import PtekitError
from ptekit.isolation import Runner, running
from ptekit.python_state import snapshot
from ptekit.tensors import Tensors
from ptekit.upstream.guards import spread
from ptekit.verify.compare import are_close
from ptekit.verify.probes import valid_case

# Two paths that mean the same, such as one with a mask that hides nothing, differ only by rounding.
_SAME_DB = 45
# Paths may agree on values like the example's and on no others, as those with and without a clamp do.
_FACTORS = (1, -1, 30)
MOST_CALLS, _MOST_SECONDS = 1100, 5


def require_one_path(captured: Captured) -> None:
    if captured.model.language:  # Its graph cannot run, and its own check covers all lengths.
        return
    _require_at_all_sizes(captured)
    if captured.lost_state:
        _require_on_later_calls(captured)


def _require_at_all_sizes(captured: Captured) -> None:
    tried, rng = [], np.random.default_rng(0)
    for line, failing in zip(captured.conditions.values(), captured.guards.failures(captured.conditions), strict=True):
        for setting in (own for own in spread(failing) if own not in tried):
            tried.append(setting)
            shapes = captured.graph.shapes_at(setting)
            with running(FlatModule(captured.model), copy_weights=True) as eager:
                case = valid_case(captured, eager, rng, shapes)
            if case and not _all_agree(captured, case[0]):
                raise PtekitError(
                    f"the model takes another path for inputs of shape {', '.join(map(str, shapes))}, at {line}\n"
                    "  A program has one path. Narrow the range, or write that line with tensor operations such as "
                    "torch.where."
                )


def _all_agree(captured: Captured, inputs: Tensors) -> bool:
    factors = _FACTORS if any(x.is_floating_point() for x in inputs) else _FACTORS[:1]
    with running(FlatModule(captured.model), copy_weights=True) as eager, running(captured.graph.module) as graph:
        return all(
            _agree(eager, graph, tuple(x * factor if x.is_floating_point() else x for x in inputs))
            for factor in factors
        )


def _require_on_later_calls(captured: Captured) -> None:
    """Go on for as long as the model's Python state changes, within limits."""
    rng, deadline = np.random.default_rng(0), time.monotonic() + _MOST_SECONDS
    with running(FlatModule(captured.model), copy_weights=True) as eager:
        other = valid_case(captured, eager, rng, captured.graph.shapes_at({}))
    cases = [captured.graph.example, *(other or ())[:1]]
    with running(FlatModule(captured.model), copy_weights=True) as eager, running(captured.graph.module) as graph:
        state = None
        for call in range(MOST_CALLS):
            if not _agree(eager, graph, cases[rng.integers(len(cases))]):
                raise PtekitError(
                    f"call {call + 1} depends on state that a program cannot keep.\n  {captured.suspicions()[0]}"
                )
            state, before = snapshot(captured.model.module), state
            if state == before or time.monotonic() > deadline:
                return


def _agree(eager: Runner, graph: Runner, inputs: Tensors) -> bool:
    """Both draw the same random numbers. An input that the model rejects shows nothing."""
    try:
        with torch.random.fork_rng(devices=[]):
            expected = eager(inputs)
    except Exception:
        return True
    with suppress(Exception):
        return are_close(expected, graph(inputs), _SAME_DB)
    return False
