"""Find the dynamic sizes at which a traced graph might not hold.

Tracing may assume more about a size than its range, such as that it is even. `torch.compile` would compile again when
that turns out false. A saved program drops the assumption, and may then give wrong numbers.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from ptekit.targets.flow import DynamicAxis, Setting

_MOST_SWEPT = 4096
_MIXTURES = 256


class Guards:
    """Make this before the work that may add assumptions."""

    def __init__(self, program: ExportedProgram, axes: Sequence[DynamicAxis]) -> None:
        names = program.graph_signature.user_inputs
        inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
        sizes = {axis: size for axis in axes if not isinstance(size := inputs[axis.input].shape[axis.axis], int)}
        self._traced = {axis: size.node.expr for axis, size in sizes.items()}
        self._example = {axis.symbol: _step(axis, size.node.hint) for axis, size in sizes.items()}
        self._shapes: Any = next((size.node.shape_env for size in sizes.values()), None)
        self._replaced = dict(self._shapes.replacements) if self._shapes else {}

    def assumptions(self) -> list[Any]:
        if not self._traced:
            return []
        asserted = (x for each in self._shapes.deferred_runtime_asserts.values() for x in each)
        return list({guard.expr: None for guard in (*self._shapes.guards, *asserted)})

    def axis_in(self, condition: Any) -> DynamicAxis:
        symbols = condition.xreplace(self._replaced).free_symbols
        return next(axis for axis, size in self._traced.items() if size.free_symbols & symbols)

    def doubtful(self) -> list[Setting]:
        """Give settings at which each assumption so far is false."""
        found: list[Setting] = []
        for failing in self.failures(self.assumptions()):
            if failing and not any(setting in failing for setting in found):
                found += spread(failing)
        return found

    def failures(self, conditions: Iterable[Any]) -> Iterator[list[Setting]]:
        """For each condition on the traced sizes, give the settings at which it is false."""
        settings: list[tuple[Setting, dict[str, int]]] = []
        for condition in conditions:
            settings = settings or [(setting, self._symbols(setting)) for setting in self._settings()]
            code = compile(PythonPrinter().doprint(condition.xreplace(self._replaced)), "<guard>", "eval")
            yield [setting for setting, symbols in settings if not _holds(code, symbols)]

    def _settings(self) -> Iterator[Setting]:
        """Sweep each axis from the example, and then mix them."""
        counts, rng = {axis.symbol: len(axis.sizes) for axis in self._traced}, random.Random(0)
        for symbol, count in counts.items():
            yield from ({**self._example, symbol: step} for step in (*range(min(count - 1, _MOST_SWEPT)), count - 1))
        for _ in range(_MIXTURES if len(counts) > 1 or max(counts.values(), default=0) > _MOST_SWEPT else 0):
            yield {symbol: rng.randrange(count) for symbol, count in counts.items()}

    def _symbols(self, setting: Mapping[str, int]) -> dict[str, int]:
        """Each traced size is a symbol, or a multiple of one plus a constant."""
        values = {}
        for axis, expression in self._traced.items():
            constant, varying = expression.as_coeff_Add()
            factor, symbol = varying.as_coeff_Mul()
            values[str(symbol)] = (axis.sizes[setting[axis.symbol]] - int(constant)) // int(factor)
        return values


def spread(failing: Sequence[Setting]) -> list[Setting]:
    """The first, and one from the middle, since the model itself may reject sizes as small as the first."""
    return [failing[index] for index in sorted({0, len(failing) // 2})] if failing else []


def _step(axis: DynamicAxis, size: int | None) -> int:
    return axis.sizes.index(size) if size is not None and size in axis.sizes else 0


def _holds(code: Any, symbols: dict[str, int]) -> bool:
    """A condition on sizes that depend on values cannot be tried."""
    with suppress(NameError, ArithmeticError, ValueError):
        return bool(eval(code, SYMPY_INTERP, symbols))
    return True
