"""Compute with the real and imaginary parts of complex tensors. The runtime has next to no kernels for those."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ptekit.rewrites.editing import trace_before
from ptekit.rewrites.operators import fourier
from ptekit.upstream.complex_parts import Parts, on_parts
from ptekit.upstream.decompositions import in_core_operators
from ptekit.upstream.pytree import tree_leaves, tree_map

aten = torch.ops.aten


def is_complex(node: fx.Node) -> bool:
    return any(isinstance(x, Tensor) and x.is_complex() for x in tree_leaves(node.meta.get("val")))


def touches_complex(node: fx.Node) -> bool:
    has_literal = any(isinstance(x, complex) for x in tree_leaves((node.args, node.kwargs)))
    return has_literal or any(map(is_complex, [node, *node.all_input_nodes]))


def split_complex(module: fx.GraphModule) -> list[fx.Node]:
    """For core operators. Give the new nodes."""
    parts: dict[fx.Node, Any] = {}
    before = set(module.graph.nodes)

    def parts_of(source: fx.Node, user: fx.Node) -> Any:
        if source not in parts and is_complex(source):
            parts[source] = trace_before(user, lambda z: _unpaired(torch.view_as_real(z)), {"z": source})
        return parts.get(source, source)

    for node in [node for node in module.graph.nodes if node.op in ("call_function", "output")]:
        if not touches_complex(node):
            continue
        if node.target is operator.getitem and node.args[0] in parts:
            result = parts[node.args[0]][node.args[1]]
        elif node.op == "output" or node.target in (aten.copy_.default, operator.getitem):
            result = None
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), partial(parts_of, user=node))
            result = trace_before(
                node, partial(_call, node.target), {"args": args, "kwargs": kwargs}, in_core_operators
            )
        if result is None:
            _rejoin_inputs(node, parts)
        elif isinstance(result, fx.Node):
            node.replace_all_uses_with(result)
        else:
            parts[node] = result
    module.graph.eliminate_dead_code()
    return [node for node in module.graph.nodes if node not in before]


def _rejoin_inputs(node: fx.Node, parts: dict[fx.Node, Any]) -> None:
    for source in node.all_input_nodes:
        if source in parts and source.op == "call_function":
            node.replace_input_with(source, trace_before(node, _joined, {"z": parts[source]}))


def _joined(z: Parts) -> Tensor:
    """The runtime has no `complex`, and multiplies complex tensors only if their shapes are the same."""
    real, imaginary = (part.to(part.dtype.to_complex()) for part in z)
    return real + imaginary * torch.tensor(1j, dtype=real.dtype).expand(real.shape).contiguous()  # type: ignore[no-any-return]


def _unpaired(pairs: Tensor) -> Parts:
    return Parts(pairs[..., 0], pairs[..., 1])


def _call(target: Any, args: Any, kwargs: Any) -> Any:
    if target in _EQUIVALENTS:
        return _EQUIVALENTS[target](*args, **kwargs)
    if target.overloadpacket in _MOVES:
        return Parts(*(target(*_part(args, index), **kwargs) for index in range(2)))
    if isinstance(dtype := kwargs.get("dtype"), torch.dtype) and dtype.is_complex:
        if not any(isinstance(x, Parts) for x in args):
            args = (Parts(args[0], torch.zeros_like(args[0])), *args[1:]) if target is aten._to_copy.default else args
        if target.overloadpacket in _CREATORS:
            return Parts(*(target(*_part(args, index), **{**kwargs, "dtype": dtype.to_real()}) for index in range(2)))
    return on_parts(target, args, kwargs)


def _part(args: Any, index: int) -> Any:
    def pick(value: Any) -> Any:
        return (value.real, value.imag)[index] if isinstance(value, complex) else value

    return tree_map(
        lambda x: x[index] if isinstance(x, Parts) else pick(x), args, is_leaf=lambda x: isinstance(x, Parts)
    )


def _full(size: Any, value: complex, *, dtype: torch.dtype | None = None, **_: Any) -> Parts:
    real = (dtype or torch.complex64).to_real()
    return Parts(torch.full(size, value.real, dtype=real), torch.full(size, value.imag, dtype=real))


def _product(a: Any, b: Any) -> Any:
    """Torch would give a real factor an imaginary part of zeros, which doubles the work."""
    z, other = (b, a) if isinstance(b, Parts) or isinstance(a, complex) else (a, b)
    if isinstance(other, complex) and not isinstance(z, Parts):
        return Parts(z * other.real, z * other.imag)
    if isinstance(z, Parts) and not isinstance(other, Parts | complex):
        return Parts(z.real * other, z.imaginary * other)
    return on_parts(aten.mul.Tensor, (a, b), {})


def _tanh(z: Parts) -> Any:
    """It is constant long before its exponentials overflow."""
    return on_parts(aten.tanh.default, (Parts(z.real.clamp(-20, 20), z.imaginary),), {})


def _sigmoid(z: Parts) -> Parts:
    half = _tanh(Parts(z.real / 2, z.imaginary / 2))
    return Parts((half.real + 1) / 2, half.imaginary / 2)


# These move values about, and all their floating operands are complex if the first is.
_MOVES = (aten.as_strided, aten.index_put, aten.reshape, aten.roll, aten.unfold, aten.lift_fresh_copy, aten.alias)
_CREATORS = (aten.empty, aten._to_copy)
_EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten._fft_r2c.default: fourier.real_to_complex,
    aten._fft_c2c.default: fourier.complex_to_complex,
    aten._fft_c2r.default: fourier.complex_to_real,
    aten._conj.default: lambda z: Parts(z.real, -z.imaginary),
    aten.complex.default: lambda real, imaginary: Parts(*torch.broadcast_tensors(real, imaginary)),
    aten.full.default: _full,
    aten.scalar_tensor.default: partial(_full, ()),
    aten.mul.Tensor: _product,
    aten.polar.default: lambda size, angle: Parts(size * angle.cos(), size * angle.sin()),
    aten.sigmoid.default: _sigmoid,
    aten.tanh.default: _tanh,
    aten.view_as_complex.default: _unpaired,
    aten.view_as_real.default: lambda z: torch.stack(list(z), -1),
}
