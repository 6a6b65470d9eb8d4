"""Turn a model into a functional graph whose inputs and outputs are flat lists of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from ptekit.capture.dynamic import NarrowedError, input_specs, requested_dims, traceable_example
from ptekit.capture.example import with_fitting_recipe, with_usable_example
from ptekit.capture.quantized import existing_precision, require_converted
from ptekit.capture.ranks import vanishing_axes
from ptekit.capture.sharing import SharedState, has_aliases, within
from ptekit.capture.tracer import Trace, Tracer
from ptekit.capture.unlift import unlift
from ptekit.errors import PtekitError, explained
from ptekit.graph import Graph
from ptekit.models.model import Model
from ptekit.nodes import source_line
from ptekit.precision import Precision
from ptekit.preprocess import Recipe
from ptekit.rewrites.half import has_narrow_weights
from ptekit.rewrites.sizes import dynamic_squeezes
from ptekit.signature import Signature, TensorSpec, baked_text
from ptekit.tensors import dtype_name, fresh_copies, tensors_in
from ptekit.upstream.guards import Guards
from ptekit.upstream.torch_internals import depends_on_values


@dataclass(frozen=True)
class Captured:
    model: Model
    graph: Graph
    signature: Signature
    guards: Guards
    conditions: Mapping[Any, str]
    """What the model's own branches found true of the example's sizes, each with its line."""
    lost_state: Mapping[str, str | None]
    """What the model changes as it runs but the graph cannot keep, each with its line if that is known."""
    draws_in_python: bool
    assertions: Sequence[str]
    """The lines that test values only to raise an error."""

    @cached_property
    def precision(self) -> Precision | None:
        """What the model was already quantized to, if it was."""
        return existing_precision(self.graph)

    @property
    def notes(self) -> tuple[str, ...]:
        """Say where the file differs from what its user might assume."""
        notes = list(self.model.notes)
        if self.precision:
            notes.append("The model was already quantized, so the check shows nothing of what quantization cost it.")
        if self.model.preprocess and not isinstance(self.model.preprocess, Recipe):
            notes.append("The model's preprocessing is Python code, so it is not in the file.")
        values = tensors_in([node.meta.get("val") for node in self.graph.module.graph.nodes])
        if narrow := {dtype_name(x.dtype) for x in values if x.dtype in (torch.float16, torch.bfloat16)}:
            kept = (
                "the file's inputs and outputs keep that"
                if has_narrow_weights(self.graph.module)
                else "so does the file"
            )
            notes.append(f"The model itself computes in {' and '.join(sorted(narrow))}, and {kept}.")
        if self.signature.outputs.has_gaps:
            notes.append("Part of the model's result is neither a tensor nor a constant, so it is not in the file.")
        labels, scores = self.model.labels, self.graph.output_values()[0]
        if labels and scores.ndim == 2 and str(scores.shape[1]) != str(len(labels)):
            notes.append(f"The model has {len(labels)} labels for {scores.shape[1]} scores, so they are not used.")
        if self.lost_state:
            notes.append(f"The model changes {next(iter(self.lost_state))} as it runs, and the file does not.")
        if self.assertions:
            notes.append(f"The file does not test its values as the model does at {self.assertions[0]}")
        return tuple(notes)

    @property
    def has_varying_rows(self) -> bool:
        """Whether values decide an output's size, as a detector's scores do."""
        return any(depends_on_values(size) for x in self.graph.output_values() for size in x.shape)

    def suspicions(self) -> list[str]:
        """Name what the model does that a graph cannot, for when the check has failed."""
        found = [
            f"The model changes {name} as it runs{f', at {line}' if line else '.'}\n"
            "  State must be tensors that keep their shapes, in a module's attributes. Create them in __init__, or "
            "pass them in and out."
            for name, line in self.lost_state.items()
        ][:1]
        if has_aliases(self.model.module):
            found.append("Two of the model's tensors are views of one. Keep one, and take the view where it is used.")
        if self.draws_in_python:
            found.append("The model draws random numbers from Python or NumPy, and a graph keeps them. Use torch's.")
        found += [
            f"A squeeze drops a dynamic axis when its size is 1, at {source_line(node)}\n"
            "  Name the axis to drop, as in squeeze(-1), or start the range at 2."
            for node, _ in dynamic_squeezes(self.graph.module.graph)
        ]
        return found[:2]


def capture_all(methods: Mapping[str, Model], *, has_loops: bool = True) -> dict[str, Captured]:
    """What is state in one method is state in all, although only its capture shows that."""
    shared = SharedState() if len(methods) > 1 else None
    while True:
        known = shared and shared.size()
        captured = {}
        for name, model in methods.items():
            try:
                captured[name] = capture(model, has_loops=has_loops, shared=shared)
            except PtekitError as error:
                raise (PtekitError(f"{name}: {error}") if shared else error) from error.__cause__
        if not shared or shared.size() == known:
            return captured


def capture(model: Model, *, has_loops: bool = True, shared: SharedState | None = None) -> Captured:
    """`has_loops` says whether the graph may hold one. `shared` is for a program of several methods."""
    require_converted(model.module)
    if any(x.is_meta for x in (*model.module.parameters(), *model.module.buffers())):
        raise PtekitError("the model has weights on the meta device, which hold no values. Load it whole, on the CPU.")
    model = with_usable_example(model)
    leaves = model.named_leaves()
    names = [name for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]
    if not names:
        raise PtekitError(
            "the model has no example inputs. Pass args=(torch tensor, ...), or --shape such as 1x3x224x224."
        )
    model = with_fitting_recipe(model)
    with explained("the example inputs do not fit the model"):
        dims = requested_dims(model)
        example = traceable_example(names, fresh_copies(leaves[name] for name in names), dims)
    tracer = Tracer(model, example, dims, has_loops)
    if shared:
        tracer = replace(
            tracer, state=within(model.module, shared.attributes), floats=within(model.module, shared.floats)
        )
    trace, inputs = _trace(tracer, names)
    if shared:
        shared.add_attributes(model.module, trace.state, trace.floats)
    with explained("torch.export cannot remove the model's in-place operations"):
        module, state = unlift(trace.program, partial(shared.name, model.module) if shared else None)
    graph = Graph(module, example, inputs, state)
    baked = {name: baked_text(leaf) for name, leaf in leaves.items() if name not in names}
    return Captured(
        model,
        replace(graph, vanishing=vanishing_axes(graph)),
        Signature(inputs=inputs, positional=model.positional_names(), baked=baked, outputs=trace.outputs),
        Guards(trace.program, graph.dynamic_axes()),
        trace.watch.conditions,
        trace.lost_state,
        trace.draws_in_python,
        trace.watch.assertions,
    )


def _trace(tracer: Tracer, names: Sequence[str]) -> tuple[Trace, tuple[TensorSpec, ...]]:
    trace = tracer.trace()
    try:
        return trace, input_specs(trace.program, names, tracer.dims)
    except NarrowedError as error:
        if not tracer.clamps_slices:  # That is slower at run time, so it is the second choice.
            return _trace(replace(tracer, clamps_slices=True), names)
        lines = "".join(f"\n  It tests the size at {line}" for line in dict.fromkeys(trace.watch.narrowed_at[-2:]))
        raise PtekitError(f"{error}{lines}") from None
