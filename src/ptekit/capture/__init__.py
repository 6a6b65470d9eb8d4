"""Turn a model into a functional graph whose inputs and outputs are flat lists of tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from traceback import extract_tb

import torch
from torch.export import ExportedProgram

from ptekit.capture.attributes import Attribute, make_buffers
from ptekit.capture.dynamic import Dims, input_specs, requested_dims, traceable_example
from ptekit.capture.flat import FlatModule
from ptekit.capture.graph import Graph
from ptekit.capture.quantized import existing_precision, require_converted
from ptekit.capture.unlift import unlift
from ptekit.errors import PtekitError, explained, users_line
from ptekit.isolation import borrowed
from ptekit.models.model import Model
from ptekit.precision import Precision
from ptekit.preprocess import Recipe
from ptekit.signature import Layout, Signature, baked_text
from ptekit.tensors import Tensors, dtype_name, fresh_copies, tensors_in
from ptekit.upstream.tracing import lenient_tracing


@dataclass(frozen=True)
class Captured:
    model: Model
    graph: Graph
    signature: Signature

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
            notes.append(f"The model itself computes in {' and '.join(sorted(narrow))}, and so does the file.")
        if self.signature.outputs.has_gaps:
            notes.append("Part of the model's result is neither a tensor nor a constant, so it is not in the file.")
        return tuple(notes)


def capture(model: Model) -> Captured:
    require_converted(model.module)
    leaves = model.named_leaves()
    names = [name for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]
    if not names:
        raise PtekitError(
            "the model has no example inputs. Pass args=(torch tensor, ...), or --shape such as 1x3x224x224."
        )
    with explained("the example inputs do not fit the model"):
        dims = requested_dims(model)
        example = traceable_example(names, fresh_copies(leaves[name] for name in names), dims)
    program, outputs = _trace(model, example, dims)
    inputs = input_specs(program, names, dims)
    with explained("torch.export cannot remove the model's in-place operations"):
        module, state = unlift(program)
    baked = {name: baked_text(leaf) for name, leaf in leaves.items() if name not in names}
    signature = Signature(inputs=inputs, positional=model.positional_names(), baked=baked, outputs=outputs)
    return Captured(model, Graph(module, example, inputs, state), signature)


def _trace(
    model: Model, example: Tensors, dims: list[Dims], state: Collection[Attribute] = ()
) -> tuple[ExportedProgram, Layout]:
    flat = FlatModule(model, traced_with=dims)
    fix = "Rewrite that part of the model" + (", or narrow or fix the dynamic axes." if any(dims) else ".")
    try:
        with (
            borrowed(model.module),
            lenient_tracing() as fixed_at,
            explained("torch.export cannot capture the model", fix),
        ):
            make_buffers(model.module, state)
            program = torch.export.export(flat, fresh_copies(example), dynamic_shapes=(tuple(dims),), strict=False)
    except PtekitError as error:
        # Eager's own error is clearer than the tracer's, where there is one.
        with (
            borrowed(model.module, copy_weights=True),
            explained("the model does not run on its example inputs", "Check their shapes."),
        ):
            FlatModule(model)(*fresh_copies(example))
        raise _with_the_change(error, fixed_at) from error.__cause__
    if not state and flat.changed_attributes():
        return _trace(model, example, dims, flat.changed_attributes())
    if not any(flat.layout.tensor_names()):
        raise PtekitError(
            "the model returns no tensor. Return tensors, alone or in tuples, lists, dicts or dataclasses."
        )
    return program, flat.layout


def _with_the_change(error: PtekitError, fixed_at: Sequence[str]) -> PtekitError:
    """Say what would make the model exportable, for the two most common reasons that it is not."""
    if fixed_at and "specialized" in str(error):
        return PtekitError(
            f"the model turns a dynamic size into a constant, at {fixed_at[0]}\n"
            "  A layer's own width does that, and so do len(), int() and loops. Use x.shape[0] and tensor operations, "
            "or give that axis a fixed size."
        )
    if "data-dependent" in str(error) and (line := users_line(extract_tb((error.__cause__ or error).__traceback__))):
        return PtekitError(
            f"the model's path or sizes depend on a tensor's values, at {line}\n"
            "  One graph cannot follow that. Use torch.where or torch.cond for a branch, and a mask for a length."
        )
    return error
