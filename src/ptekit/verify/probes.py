"""The made-up inputs of the check, with the eager model's results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch

from ptekit.capture import Captured
from ptekit.errors import explained
from ptekit.invent import Daring, invent_inputs
from ptekit.isolation import Runner, borrowed
from ptekit.targets.flow import Setting
from ptekit.tensors import Tensors
from ptekit.verify.hashing import with_large_ids

Shapes = Sequence[Sequence[int]]


def probes(
    captured: Captured, eager: Runner, fresh: int, notes: list[str], doubtful: Sequence[Setting] = ()
) -> Iterator[tuple[str, Tensors, Tensors]]:
    """Yield a name, inputs and eager's outputs for the example, fresh inputs of all sizes, and the example again.

    `doubtful` has sizes at which an assumption of the lowering is false.
    """
    example, rng = captured.graph.example, np.random.default_rng(2)
    with explained("the model does not run on its example inputs"):
        expected = eager(example)
    yield "the example", example, expected
    must_be_finite, is_varied = [bool(x.isfinite().all()) for x in expected], False
    for number, shapes in enumerate(_shapes(captured, rng, fresh)):
        name = _name(shapes)
        # Every other input only shuffles the example, which keeps its distribution whatever that is.
        if case := _first_valid(captured, eager, rng, shapes, list(Daring)[number % 2 :], must_be_finite):
            yield name, *case
            is_varied = is_varied or not all(map(torch.equal, case[0], example))
        else:
            notes.append(f"The model itself rejects {name}, so the file was not tried on it.")
    if not is_varied:
        notes.append("No valid input but the example could be made up. Pass --data, so that others are tried.")
    for shapes in _doubtful_shapes(captured, doubtful):
        if case := _first_valid(captured, eager, rng, shapes, list(Daring), must_be_finite):
            yield _name(shapes), *case
    if (ids := with_large_ids(captured.graph)) and (outputs := _attempt(captured, eager, ids, must_be_finite)):
        yield "ids of 62 bits (if yours are smaller, take them as int32)", ids, outputs
    yield "the example, called again", example, eager(example)


def stand_ins_for_data(captured: Captured, eager: Runner, count: int) -> Iterator[tuple[str, Tensors, Tensors]]:
    """More fresh inputs, of the example's sizes."""
    rng, shapes = np.random.default_rng(4), [x.shape for x in captured.graph.example]
    for number in range(count):
        must_be_finite = [True] * len(captured.signature.output_names)
        if case := _first_valid(captured, eager, rng, shapes, list(Daring)[number % 2 :], must_be_finite):
            yield _name(shapes), *case


def random_inputs(captured: Captured, eager: Runner, rng: np.random.Generator) -> Tensors:
    """Make up one input that the model takes, with sizes anywhere within bounds."""
    example, specs = captured.graph.example, captured.signature.inputs
    setting = {axis.symbol: rng.uniform() for spec in specs for axis in spec.axes.values()}
    case = valid_case(captured, eager, rng, _sizes(captured, setting))
    return case[0] if case else example


def valid_case(
    captured: Captured, eager: Runner, rng: np.random.Generator, shapes: Shapes
) -> tuple[Tensors, Tensors] | None:
    """Make up inputs of these shapes, and give them with eager's outputs, unless the model rejects them."""
    with borrowed(captured.model.module) if captured.graph.state else nullcontext():
        must_be_finite = [bool(x.isfinite().all()) for x in eager(captured.graph.example)]
    return _first_valid(captured, eager, rng, shapes, list(Daring), must_be_finite)


def _name(shapes: Shapes) -> str:
    return f"a fresh input of shape {', '.join(str(list(shape)) for shape in shapes[:3])}"


def _doubtful_shapes(captured: Captured, doubtful: Sequence[Setting]) -> list[Shapes]:
    """Tracing takes every dynamic size to be at least 2, and may have assumed more."""
    graph = captured.graph
    # A step from the example changes the parity of every size.
    neighbour = {
        x.symbol: abs(x.sizes.index(graph.example[x.input].shape[x.axis]) - 1)
        for x in graph.dynamic_axes()
        if graph.example[x.input].shape[x.axis] in x.sizes and len(x.sizes) > 2
    }
    settings = [*graph.smallest_settings()[:-1], *filter(None, [neighbour]), *captured.guards.doubtful(), *doubtful]
    return list({str(shapes): shapes for shapes in map(graph.shapes_at, settings)}.values())


def _first_valid(
    captured: Captured,
    eager: Runner,
    rng: np.random.Generator,
    shapes: Shapes,
    darings: Sequence[Daring],
    must_be_finite: Sequence[bool],
) -> tuple[Tensors, Tensors] | None:
    for daring in darings:
        inputs = invent_inputs(captured, rng, shapes, daring)
        if (outputs := _attempt(captured, eager, inputs, must_be_finite)) is not None:
            return inputs, outputs
    return None


def _sizes(captured: Captured, setting: dict[str, float]) -> Shapes:
    specs = captured.signature.inputs
    return [[size if isinstance(size, int) else size.at(setting[size.symbol]) for size in spec.shape] for spec in specs]


def _shapes(captured: Captured, rng: np.random.Generator, fresh: int) -> list[Shapes]:
    specs = captured.signature.inputs
    own: Shapes = [x.shape for x in captured.graph.example]
    symbols = sorted({axis.symbol for spec in specs for axis in spec.axes.values()})
    if not symbols:
        return [own] * fresh
    # The smallest and the largest sizes, then inner ones that differ from axis to axis.
    settings = [dict.fromkeys(symbols, 0.0), dict.fromkeys(symbols, 1.0)]
    settings += [{symbol: rng.uniform(*span) for symbol in symbols} for span in ((0.02, 0.2), (0.2, 0.8))]
    resized = [_sizes(captured, setting) for setting in settings]
    return [*resized, *[own] * max(1, fresh - len(resized))]


def _attempt(captured: Captured, eager: Runner, inputs: Tensors, must_be_finite: Sequence[bool]) -> Tensors | None:
    """Give eager's outputs, or None if the inputs lie outside the model's domain."""
    try:
        with borrowed(captured.model.module) if captured.graph.state else nullcontext():
            outputs = eager(inputs)
    except Exception:
        return None
    if any(is_needed and not x.isfinite().all() for is_needed, x in zip(must_be_finite, outputs, strict=False)):
        return None
    # The attempt ran on a copy of the state, so that a rejected input leaves no trace in it.
    return eager(inputs) if captured.graph.state else outputs
