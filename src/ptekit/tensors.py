"""Find, replace, resize and pack the tensors inside ordinary Python values."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """List the keys and items of a container, or return None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    return None


def named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield everything in `value` that is not a container, in order, under a dotted path."""
    items = children(value)
    if items is None:
        yield name, value
    for key, item in items or ():
        yield from named_leaves(item, f"{name}.{key}" if name else str(key))


def tensors_in(value: Any) -> Tensors:
    return tuple(leaf for _, leaf in named_leaves(value) if isinstance(leaf, Tensor))


def with_tensors(value: Any, tensors: Iterable[Tensor]) -> Any:
    """Copy `value`, taking its tensors from `tensors` in order."""
    supply = iter(tensors)
    return with_leaves(value, lambda leaf: next(supply), lambda leaf: isinstance(leaf, Tensor))


def with_leaves(value: Any, convert: Callable[[Any], Any], is_wanted: Callable[[Any], bool]) -> Any:
    """Copy the containers that hold a wanted leaf, with each of those converted."""
    if is_wanted(value):
        return convert(value)
    if not any(is_wanted(leaf) for _, leaf in named_leaves(value)):
        return value
    items = {key: with_leaves(item, convert, is_wanted) for key, item in children(value) or ()}
    if isinstance(value, list | tuple):
        return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(items.values())
    rebuilt = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, Mapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def fresh_copies(tensors: Iterable[Tensor]) -> Tensors:
    """Copy to contiguous CPU tensors that share no memory with each other or with the originals."""
    return tuple(x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for x in tensors)


def tiled(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeat `x` along each axis to reach `shape`, so that its values stay valid for the model."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x


def stand_in(rng: np.random.Generator, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Make up an input from its shape alone. Integers are 0 or 1, which suits both indices and masks."""
    return torch.as_tensor(rng.standard_normal(shape) if dtype.is_floating_point else rng.integers(0, 2, shape)).to(
        dtype
    )


def raw_bytes(x: Tensor) -> np.ndarray[Any, Any]:
    """Without a copy. `numpy()` would forbid resizing the user's own storage from then on."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous()
    return np.from_dlpack(flat.as_strided([flat.numel()], [1]).view(torch.uint8))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pack(tensors: Iterable[Tensor]) -> bytes:
    return safetensors.torch.save({str(index): x for index, x in enumerate(fresh_copies(tensors))})


def unpack(packed: bytes) -> Tensors:
    by_index = safetensors.torch.load(packed)
    return tuple(by_index[str(index)] for index in range(len(by_index)))


def probabilities(scores: Tensor) -> Tensor:
    """Normalize rows of class scores, unless the model did."""
    scores = scores.float()
    is_normalized = bool((scores >= 0).all()) and torch.allclose(scores.sum(-1), torch.tensor(1.0), atol=0.02)
    return scores if is_normalized else scores.softmax(-1)
