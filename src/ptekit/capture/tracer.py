"""Run torch.export, again if need be with what the last attempt showed about the model."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from traceback import extract_tb

import numpy as np
import torch
from torch.export import ExportedProgram

from ptekit.capture.attributes import Attribute, make_buffers, numbers_in
from ptekit.capture.dynamic import Dims
from ptekit.capture.flat import FlatModule, Tracing
from ptekit.errors import PtekitError, explained, model_line
from ptekit.isolation import borrowed
from ptekit.models.model import Model
from ptekit.signature import Layout
from ptekit.tensors import Tensors, fresh_copies
from ptekit.upstream.tracing import Shadow, Watch, lenient_tracing

_EXAMPLE_ADVICE = "Check their shapes and dtypes (as in --shape 1x5:int64), and pass named inputs as kwargs=."


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    outputs: Layout
    watch: Watch
    lost_state: dict[str, str | None]
    """What the model changes but the program cannot keep, and where if that is known."""
    draws_in_python: bool
    state: frozenset[Attribute]
    floats: frozenset[Attribute]


@dataclass(frozen=True)
class Tracer:
    model: Model
    example: Tensors
    dims: list[Dims]
    has_loops: bool
    state: frozenset[Attribute] = frozenset()
    clamps_slices: bool = False
    floats: frozenset[Attribute] = frozenset()
    shadows: frozenset[Shadow] = frozenset()

    def trace(self) -> Trace:
        module, watch, generators = self.model.module, Watch(), _generators()
        flat = FlatModule(self.model, Tracing(self.dims, self.state, self.has_loops, self.clamps_slices))
        fix = "Rewrite that part of the model" + (", or narrow or fix the dynamic axes." if any(self.dims) else ".")
        try:
            with borrowed(module), explained("torch.export cannot capture the model", fix):
                make_buffers(module, self.state, self.floats)
                with lenient_tracing(watch, self.shadows):
                    program = torch.export.export(
                        flat, fresh_copies(self.example), dynamic_shapes=(tuple(self.dims),), strict=False
                    )
        except PtekitError as error:
            if watch.shadows <= self.shadows:
                if not self.model.language:  # Its operators cannot run.
                    self._counters()  # Eager's own error is clearer than the tracer's, where there is one.
                raise self._with_the_change(error, watch) from error.__cause__
            return replace(self, shadows=self.shadows | watch.shadows).trace()
        draws_in_python = generators != _generators()
        state, shadows = self.state | flat.changed_attributes(), self.shadows | watch.shadows
        counters = self._counters() if set(flat.touched_paths()) & set(map(_dotted, numbers_in(module))) else {}
        if (state | counters.keys(), shadows) != (self.state, self.shadows):
            floats = self.floats.union(key for key, kind in counters.items() if kind is float)
            return replace(self, state=state.union(counters), floats=floats, shadows=shadows).trace()
        if not any(flat.layout.tensor_names()):
            raise PtekitError(
                "the model returns no tensor. Return tensors, alone or in tuples, lists, dicts or dataclasses."
            )
        paths = {id(part): path for path, part in module.named_modules()}
        lines = {_dotted((paths[own], name)): line for (own, name), line in watch.assignments.items() if own in paths}
        lost = {path: lines.get(path) for path in flat.touched_paths()}
        return Trace(program, flat.layout, watch, lost, draws_in_python, self.state, self.floats)

    def _counters(self) -> dict[Attribute, type]:
        """Find the numbers that change from call to call, as opposed to those that only note a size."""
        module, seen = self.model.module, []
        with (
            borrowed(module, copy_weights=True),
            explained("the model does not run on its example inputs", _EXAMPLE_ADVICE),
        ):
            for _ in range(2):
                FlatModule(self.model)(*fresh_copies(self.example))
                seen.append(numbers_in(module))
        return {key: type(seen[1].get(key)) for key in numbers_in(module) if seen[0].get(key) != seen[1].get(key)}

    def _with_the_change(self, error: PtekitError, watch: Watch) -> PtekitError:
        """Say what would make the model exportable, for the two most common reasons that it is not."""
        if "specialized" in str(error) and "data-dependent" not in str(error):
            place = f", at {watch.fixed_at[0]}" if watch.fixed_at else "."
            return PtekitError(
                f"the model turns a dynamic size into a constant{place}\n"
                "  A layer's own width does that, and so does a Python loop. Use tensor operations or a recurrent "
                "layer, or give that axis a fixed size."
            )
        frames = extract_tb((error.__cause__ or error).__traceback__)
        if "data-dependent" in str(error) or "DataDependent" in str(error):
            counters = sorted(map(_dotted, self.state & numbers_in(self.model.module).keys()))
            if line := model_line(frames):
                return PtekitError(
                    f"the model's path or sizes depend on a tensor's values, at {line}\n"
                    "  One graph cannot follow that. Use torch.where or torch.cond for a branch, and a mask for a "
                    "length."
                    + (f"\n  {counters[0]} changes with each call, so it counts as a tensor." if counters else "")
                )
        return error


def _generators() -> tuple[object, ...]:
    return random.getstate(), repr(np.random.get_state()[1:3])  # type: ignore[index]  # noqa: NPY002


def _dotted(attribute: Attribute) -> str:
    return ".".join(filter(None, attribute))
