"""A program that torch.export already captured, in memory or as a .pt2 file."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from ptekit.errors import PtekitError, explained
from ptekit.graph import traced_inputs
from ptekit.models import Request
from ptekit.models.model import Model
from ptekit.tensors import fresh_copies, tensors_in, with_tensors


def load(name: str, request: Request) -> Model:
    path = Path(name).expanduser()
    import_module("torchao.quantization.pt2e.quantize_pt2e")  # It registers the operators of a quantized program.
    with explained(f"cannot load {name}", "Save it with torch.export.save."), path.open("rb") as file:
        program = torch.export.load(file)
    return replace(from_program(program), name=path.name, shares_example=True)


def from_program(program: ExportedProgram) -> Model:
    if program.example_inputs is None:
        raise PtekitError("the ExportedProgram has no example inputs. Set its example_inputs to (args, kwargs).")
    # The copies are distinct objects, by which the collection tells inputs apart.
    args, kwargs = with_tensors(program.example_inputs, fresh_copies(tensors_in(program.example_inputs)))
    traced = traced_inputs(program)
    sizes = [size.node.expr for fake in traced for size in fake.shape if not isinstance(size, int)]
    roots = {symbol: _root(program, symbol, sizes) for size in sizes for symbol in size.free_symbols}
    shapes = ShapesCollection()
    for example, fake in zip(tensors_in((args, kwargs)), traced, strict=True):
        shapes[example] = {i: _dim(size, roots) for i, size in enumerate(fake.shape) if not isinstance(size, int)}
    return Model(
        program.module(check_guards=False), args, kwargs, shapes, shares_example=False, name="exported_program"
    )


def _root(program: ExportedProgram, symbol: Any, sizes: list[Any]) -> Any:
    """Only a named Dim can have others derived from it, but it also refuses guards that the program was traced with."""
    bounds = program.range_constraints[symbol]
    limits: dict[str, Any] = {
        "min": int(bounds.lower) or None,
        "max": int(bounds.upper) if bounds.upper.is_Integer else None,
    }
    has_derived = any(symbol in size.free_symbols and size != symbol for size in sizes)
    return Dim(str(symbol), **limits) if has_derived else Dim.DYNAMIC(**limits)


def _dim(size: Any, roots: dict[Any, Any]) -> Any:
    expression = size.node.expr
    if not expression.free_symbols or expression.is_Symbol:
        return roots.get(expression)
    symbol = next(iter(expression.free_symbols))
    with explained(f"cannot follow the program's dynamic size {expression}", "Pass dynamic_shapes= yourself."):
        return roots[symbol] * int(expression.diff(symbol)) + int(expression.subs(symbol, 0))
