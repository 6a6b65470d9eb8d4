"""Every Fourier transform from the one that the runtime has: forward, of real values, along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ptekit.upstream.complex_parts import Parts

aten = torch.ops.aten


def real_to_complex(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Parts:
    *others, last = dim
    z = _half(x, last) if onesided else _whole(x, last)
    return _scaled(_along(z, others), [x.shape[axis] for axis in dim], normalization)


def complex_to_complex(z: Parts, dim: Sequence[int], normalization: int, forward: bool) -> Parts:
    sizes = [z.real.shape[axis] for axis in dim]
    return _scaled(_along(z, dim) if forward else _swapped(_along(_swapped(z), dim)), sizes, normalization)


def complex_to_real(z: Parts, dim: Sequence[int], normalization: int, last_dim_size: int) -> Tensor:
    *others, last = dim
    z = _mirrored(_swapped(_along(_swapped(z), others)), last, last_dim_size)
    # The real part is even and the imaginary part odd, so one transform of their sum keeps them apart.
    edges = 2 * torch.arange(last_dim_size) % last_dim_size == 0
    odd = z.imaginary.masked_fill(edges.reshape(-1, *[1] * (z.real.ndim - 1 - last % z.real.ndim)), 0)
    both = _scaled(_whole(z.real + odd, last), [z.real.shape[axis] for axis in dim], normalization)
    return both.real + both.imaginary  # type: ignore[no-any-return]


def _half(x: Tensor, axis: int) -> Parts:
    pairs = torch.view_as_real(aten._fft_r2c(x.movedim(axis, -1).contiguous(), [x.ndim - 1], 0, True))
    return Parts(pairs[..., 0].movedim(-1, axis), pairs[..., 1].movedim(-1, axis))


def _mirrored(z: Parts, axis: int, size: int) -> Parts:
    """The upper frequencies of a real signal are the conjugates of the lower."""
    places = torch.arange(size)
    sources = torch.minimum(places, size - places)
    signs = torch.where(places == sources, 1, -1).reshape(-1, *[1] * (z.real.ndim - 1 - axis % z.real.ndim))
    return Parts(z.real.index_select(axis, sources), z.imaginary.index_select(axis, sources) * signs.to(z.real.dtype))


def _whole(x: Tensor, axis: int) -> Parts:
    return _mirrored(_half(x, axis), axis, x.shape[axis])


def _along(z: Parts, axes: Sequence[int]) -> Parts:
    for axis in axes:
        a, b = _whole(z.real, axis), _whole(z.imaginary, axis)
        z = Parts(a.real - b.imaginary, a.imaginary + b.real)
    return z


def _swapped(z: Parts) -> Parts:
    """Swapping the parts before and after turns a transform into its inverse."""
    return Parts(z.imaginary, z.real)


def _scaled(z: Parts, sizes: Sequence[int], normalization: int) -> Parts:
    """`normalization` is 0 for none, 1 for the root of the size, and 2 for the size."""
    if not normalization:
        return z
    factor = torch.full((), math.prod(sizes), dtype=z.real.dtype) ** (-normalization / 2)
    return Parts(z.real * factor, z.imaginary * factor)
