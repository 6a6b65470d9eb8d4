"""Dynamic shapes: from the user's nested form to one entry per tensor, and back from the traced graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from ptekit.errors import PtekitError, did_you_mean
from ptekit.graph import traced_inputs
from ptekit.models.model import Model
from ptekit.signature import Axis, TensorSpec
from ptekit.tensors import Tensors, children, dtype_name, tiled

Dims = dict[int, Any]
"""The `Dim` of each dynamic axis of one tensor."""

_UNBOUNDED = 2**31


class NarrowedError(PtekitError):
    """The trace holds for only a part of a dynamic axis's range."""


def requested_dims(model: Model) -> list[Dims]:
    """Read `dynamic_shapes`, given by position or by name as torch.export takes it."""
    arguments, spec = model.arguments(), model.dynamic_shapes
    if isinstance(spec, ShapesCollection):
        spec = spec.dynamic_shapes(model.module, model.args, model.kwargs)
    parameters = model.call_signature().parameters
    if isinstance(spec, list | tuple):
        # torch.export pairs them in the order of forward's parameters, whatever the order of kwargs.
        bound = model.call_signature().bind(*model.args, **model.kwargs).arguments
        is_grouped = len(spec) == len(bound) and all(
            isinstance(item, list | tuple) for name, item in zip(bound, spec, strict=True) if name not in arguments
        )
        names = list(bound) if is_grouped else list(arguments)
        if len(spec) != len(names):
            raise PtekitError(f"dynamic_shapes has {len(spec)} entries, but the arguments are {', '.join(arguments)}.")
        spec = dict(zip(names, spec, strict=True))
    if not isinstance(spec, Mapping | None):
        raise PtekitError("dynamic_shapes must be a tuple or a dict, such as {'x': {0: Dim('batch', max=8)}}.")
    by_name = dict(spec or {})
    for name, parameter in parameters.items():
        if name in by_name and parameter.kind is parameter.VAR_POSITIONAL:
            by_name |= {f"{name}.{index}": item for index, item in enumerate(by_name.pop(name) or ())}
        elif name in by_name and parameter.kind is parameter.VAR_KEYWORD:
            by_name |= by_name.pop(name) or {}
    return list(_walk(arguments, by_name, "dynamic_shapes"))


def _walk(value: Any, spec: Any, path: str) -> Iterator[Dims]:
    items = children(value)
    entries = {} if spec is None else dict(children(spec) or ())
    if spec is not None and children(spec) is None:
        raise PtekitError(f"{path} must be None, or map a tensor's axes to Dims, as in {{0: Dim('batch', max=8)}}.")
    if isinstance(value, torch.Tensor):
        if any(not isinstance(axis, int) or not -value.ndim <= axis < value.ndim for axis in entries):
            raise PtekitError(f"{path} names the axes {list(entries)}, but that tensor has {value.ndim} axes.")
        fixed = (type(None), int)
        yield {
            a % value.ndim: _roomy(dim)
            for a, dim in entries.items()
            if not isinstance(dim, fixed) and dim != Dim.STATIC
        }
        return
    keys = [key for key, _ in items or ()]
    if isinstance(spec, list | tuple):
        entries = dict(zip(keys, spec, strict=False))
    if unknown := [key for key in entries if key not in keys]:
        raise PtekitError(
            f"{path} names {unknown[0]!r}, which is no input. {did_you_mean(str(unknown[0]), map(str, keys))}"
        )
    for key, item in items or ():
        yield from _walk(item, entries.get(key), f"{path}[{key!r}]")


def _roomy(dim: Any) -> Any:
    """The tracer counts sizes from 2, so it would take the range 1..2 for a constant."""
    return Dim.DYNAMIC(min=dim.min or None, max=3) if getattr(dim, "max", None) == 2 else dim


def traceable_example(names: Sequence[str], example: Tensors, dims: Sequence[Dims]) -> Tensors:
    """Grow dynamic axes of size one, which the tracer would take for constants."""
    grown = []
    for name, x, axes in zip(names, example, dims, strict=True):
        for axis, dim in axes.items():
            if not hasattr(dim, "max"):
                raise PtekitError(f"axis {axis} of {name} is marked {dim!r}. Use a Dim, such as Dim('n', max=64).")
            if dim.max is None or dim.max >= _UNBOUNDED:
                raise PtekitError(
                    f"axis {axis} of {name} is dynamic but has no maximum, and ExecuTorch plans memory ahead.\n"
                    "  Give it one, as in Dim('n', max=64) or Dim.AUTO(max=64)."
                )
        grown.append(tiled(x, [2 if axis in axes and size == 1 else size for axis, size in enumerate(x.shape)]))
    return tuple(grown)


def input_specs(program: ExportedProgram, names: Sequence[str], dims: Sequence[Dims]) -> tuple[TensorSpec, ...]:
    symbols: dict[Any, str] = {}
    specs = []
    for name, value, axes in zip(names, traced_inputs(program), dims, strict=True):
        shape = [
            _axis(program, size, axes[index], symbols, f"axis {index} of {name}") if index in axes else int(size)
            for index, size in enumerate(value.shape)
        ]
        specs.append(TensorSpec(name=name, dtype=dtype_name(value.dtype), shape=tuple(shape)))
    return tuple(specs)


def _axis(program: ExportedProgram, size: Any, dim: Any, symbols: dict[Any, str], what: str) -> int | Axis:
    if isinstance(size, int) or not size.node.expr.free_symbols:
        return int(size)  # Dim.AUTO lets the model fix the size.
    expression = size.node.expr
    symbol, *others = expression.free_symbols
    step = expression.diff(symbol)
    if others or not step.is_Integer or step < 1:
        raise PtekitError(f"the model ties {what} to other sizes as {expression}. Give it a fixed size.")
    bounds = program.range_constraints[symbol]
    # The tracer assumes that sizes start at 2. Size 1 is kept if it was asked for, and the check tries it.
    least = 1 if bounds.lower <= 2 else bounds.lower
    while expression.subs(symbol, least) < max(dim.min or 1, 1):
        least += 1
    low, high = int(expression.subs(symbol, least)), int(expression.subs(symbol, bounds.upper))
    if high <= dim.max - step or (dim.min and low >= dim.min + step):
        raise NarrowedError(f"the model takes only {low}..{high} along {what}. Narrow the range to that.")
    return Axis(symbol=symbols.setdefault(symbol, f"s{len(symbols)}"), min=low, max=high, step=int(step))
