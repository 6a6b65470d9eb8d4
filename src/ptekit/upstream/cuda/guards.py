"""Catch a program that is right only at sizes like the example's.

Lowering may assume more about a dynamic size than the model did, such as that it is even. `torch.compile` would compile
again when that turns out false. AOTInductor drops the assumption, and the program then gives wrong numbers or crashes.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ptekit.errors import CompilerFaultError
from ptekit.targets.flow import DynamicAxis

_MOST_SWEPT = 1024
_MIXTURES = 256


def watch_guards(program: ExportedProgram, axes: Sequence[DynamicAxis]) -> Callable[[], None]:
    """Return a function to call after lowering."""
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    traced = {axis: size.node.expr for axis in axes if not isinstance(size := inputs[axis.input].shape[axis.axis], int)}
    guards = inputs[0].fake_mode.shape_env.guards if traced else []
    known = len(guards)
    values = (node.meta.get("val") for node in program.graph.nodes)
    inner = {size.node.expr for x in values for size in getattr(x, "shape", ()) if not isinstance(size, int)}

    def require_kept() -> None:
        assumed = [guard.expr for guard in guards[known:] if not _only_excludes_one(guard.expr)]
        for steps in _settings(axes) if assumed else ():
            sizes = {axis: axis.sizes[steps[axis.symbol]] for axis in traced}
            known_sizes = _solved({traced[axis]: size for axis, size in sizes.items()})
            # Code for sizes from 2 serves size 1 as well, as all of torch.export takes for granted.
            if any(_value(size, known_sizes) in (0, 1) for size in inner):
                continue
            for guard in assumed:
                if _value(guard, known_sizes) not in (None, True):
                    axis = next(axis for axis in traced if traced[axis].free_symbols & guard.free_symbols)
                    raise CompilerFaultError(
                        f"the compiled code would not hold when axis {axis.axis} of {axis.name} is {sizes[axis]}.\n"
                        "Fix or narrow that axis, or pass --keep-on-cpu for the layer that assumes its size."
                    )

    return require_kept


def _only_excludes_one(guard: Any) -> bool:
    return isinstance(guard, sympy.Ne) and guard.rhs in (0, 1) and not guard.has(Mod, PythonMod, sympy.Mod)


def _value(expression: Any, symbols: dict[Any, int]) -> Any:
    is_known = expression.free_symbols <= symbols.keys()
    return sympy_interp(PythonReferenceAnalysis, symbols, expression) if is_known else None


def _settings(axes: Sequence[DynamicAxis]) -> Iterator[Mapping[str, int]]:
    """Sweep each axis, and then mix them. Give each symbol's number of steps."""
    spans = {axis.symbol: range(axis.sizes[0] == 1, len(axis.sizes)) for axis in axes}
    largest, rng = {symbol: span[-1] for symbol, span in spans.items()}, random.Random(0)
    for symbol, span in spans.items():
        yield from (largest | {symbol: step} for step in (span[-1], *span[:_MOST_SWEPT]))
    for _ in range(_MIXTURES):
        yield {symbol: rng.choice(span) for symbol, span in spans.items()}


def _solved(sizes: Mapping[Any, int]) -> dict[Any, int]:
    """Each traced size is a symbol, or a multiple of one plus a constant."""
    values = {}
    for expression, size in sizes.items():
        if len(expression.free_symbols) == 1:
            (symbol,) = expression.free_symbols
            constant, varying = expression.as_coeff_Add()
            values[symbol] = int((size - constant) // varying.as_coeff_Mul()[0])
    return values
