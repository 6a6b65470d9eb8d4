"""Refuse a model whose Python takes another path at some dynamic size, if that changes its results."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from ptekit.capture import Captured
from ptekit.capture.flat import FlatModule
from ptekit.errors import PtekitError
from ptekit.isolation import running
from ptekit.tensors import Tensors
from ptekit.upstream.guards import spread
from ptekit.verify.compare import Meter, mismatch
from ptekit.verify.noise import draws_noise
from ptekit.verify.probes import valid_case

# Two paths that mean the same, such as one with a mask that hides nothing, differ only by rounding.
_SAME_DB = 30


def require_one_path(captured: Captured) -> None:
    if draws_noise(captured.graph):
        return
    tried, rng = [], np.random.default_rng(0)
    for line, failing in zip(captured.conditions.values(), captured.guards.failures(captured.conditions), strict=True):
        for setting in (own for own in spread(failing) if own not in tried):
            tried.append(setting)
            shapes = captured.graph.shapes_at(setting)
            with running(FlatModule(captured.model), copy_weights=True) as eager:
                case = valid_case(captured, eager, rng, shapes)
            if case and not _graph_gives(captured, *case):
                raise PtekitError(
                    f"the model takes another path for inputs of shape {', '.join(map(str, shapes))}, at {line}\n"
                    "  A program has one path. Narrow the range, or write that line with tensor operations such as "
                    "torch.where."
                )


def _graph_gives(captured: Captured, inputs: Tensors, expected: Tensors) -> bool:
    with suppress(Exception), running(captured.graph.module) as run:
        actual = run(inputs)
        if not mismatch("", expected, actual, captured.signature.output_names):
            (meter := Meter(len(expected))).add(expected, actual)
            return min(meter.sqnr_db()) >= _SAME_DB
    return False
