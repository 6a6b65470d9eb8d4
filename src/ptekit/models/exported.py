"""A program that torch.export already captured, in memory or as a .pt2 file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from ptekit.errors import PtekitError, explained
from ptekit.models import Request
from ptekit.models.model import Model
from ptekit.tensors import fresh_copies, tensors_in, with_tensors


def load(name: str, request: Request) -> Model:
    path = Path(name).expanduser()
    with explained(f"cannot load {name}", "Save it with torch.export.save."), path.open("rb") as file:
        program = torch.export.load(file)
    return replace(from_program(program), name=path.name, shares_example=True)


def from_program(program: ExportedProgram) -> Model:
    if program.example_inputs is None:
        raise PtekitError("the ExportedProgram has no example inputs. Set its example_inputs to (args, kwargs).")
    # The copies are distinct objects, by which the collection tells inputs apart.
    args, kwargs = with_tensors(program.example_inputs, fresh_copies(tensors_in(program.example_inputs)))
    user_inputs = set(program.graph_signature.user_inputs)
    traced = tensors_in(
        [n.meta.get("val") for n in program.graph.find_nodes(op="placeholder") if n.name in user_inputs]
    )
    shapes = ShapesCollection()
    for example, fake in zip(tensors_in((args, kwargs)), traced, strict=True):
        shapes[example] = {i: _dim(program, size) for i, size in enumerate(fake.shape) if not isinstance(size, int)}
    return Model(
        program.module(check_guards=False), args, kwargs, shapes, shares_example=False, name="exported_program"
    )


def _dim(program: ExportedProgram, size: Any) -> object:
    bounds = program.range_constraints.get(size.node.expr)
    if bounds is None:
        return None
    low = int(bounds.lower) if bounds.lower > 2 else None  # The tracer writes 2 where it was given no minimum.
    return Dim.DYNAMIC(min=low, max=int(bounds.upper) if bounds.upper.is_Integer else None)
