"""Catch a program that is right only at sizes like the example's, since the check may have no GPU to try others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.utils._sympy.functions import Mod, PythonMod

from ptekit.errors import CompilerFaultError
from ptekit.targets.flow import DynamicAxis
from ptekit.upstream.guards import Guards


def watch_guards(program: ExportedProgram, axes: Sequence[DynamicAxis]) -> Callable[[], None]:
    """Return a function to call after lowering."""
    guards = Guards(program, axes)
    known = set(guards.assumptions())
    values = (node.meta.get("val") for node in program.graph.nodes)
    inner = {size.node.expr for x in values for size in getattr(x, "shape", ()) if not isinstance(size, int)}

    def require_kept() -> None:
        assumed = [own for own in guards.assumptions() if own not in known and not _only_excludes_one(own)]
        # Code for sizes from 2 serves size 1 as well, as all of torch.export takes for granted.
        small = guards.failures(sympy.Gt(size, 1, evaluate=False) for size in inner) if assumed else ()
        excused = {frozenset(setting.items()) for failing in small for setting in failing}
        for assumption, failing in zip(assumed, guards.failures(assumed), strict=True):
            for setting in (own for own in failing if frozenset(own.items()) not in excused):
                axis = guards.axis_in(assumption)
                raise CompilerFaultError(
                    f"the compiled code would not hold when axis {axis.axis} of {axis.name} is "
                    f"{axis.sizes[setting[axis.symbol]]}.\n"
                    "Fix or narrow that axis, or pass --keep-on-cpu for the layer that assumes its size."
                )

    return require_kept


def _only_excludes_one(guard: Any) -> bool:
    return isinstance(guard, sympy.Ne) and guard.rhs in (0, 1) and not guard.has(Mod, PythonMod, sympy.Mod)
