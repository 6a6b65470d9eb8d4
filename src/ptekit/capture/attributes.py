"""State that a model keeps by assignment, which torch.export follows only for the outermost module's buffers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from ptekit.tensors import tensors_in, with_tensors

Attribute = tuple[str, str]
"""A module's path, and the attribute's name."""


def trace_assignments(module: nn.Module, call: Callable[[], Any]) -> tuple[Any, set[Attribute]]:
    """Call, and turn each assignment to a buffer into a write. Also give the attributes that should be buffers."""
    buffers, plain = _buffers(module), _plain(module)
    result = call()
    if assigned := _reassigned(buffers, _buffers(module)):
        # Any of these may be a buffer's old value, or a view of it.
        result = with_tensors(result, (x.clone() for x in tensors_in(result)))
        for (path, name), new in {key: new.clone() for key, new in assigned.items()}.items():
            setattr(module.get_submodule(path), name, buffers[path, name])
            buffers[path, name].copy_(new)
    return result, set(_reassigned(plain, _plain(module)))


def make_buffers(module: nn.Module, attributes: Collection[Attribute]) -> None:
    """For a borrowed module."""
    for path, name in attributes:
        part = module.get_submodule(path)
        part.register_buffer(name, vars(part).pop(name))


def _buffers(module: nn.Module) -> dict[Attribute, Tensor]:
    return {(path, name): x for path, part in module.named_modules() for name, x in part.named_buffers(recurse=False)}


def _plain(module: nn.Module) -> dict[Attribute, Tensor]:
    parts = module.named_modules()
    return {(path, name): x for path, part in parts for name, x in vars(part).items() if isinstance(x, Tensor)}


def _reassigned(before: dict[Attribute, Tensor], after: dict[Attribute, Tensor]) -> dict[Attribute, Tensor]:
    """Select the new values that would fit in the old ones' place."""
    return {
        key: new
        for key, old in before.items()
        if (new := after.get(key, old)) is not old
        and all(isinstance(size, int) for size in new.shape)
        and (new.shape, new.dtype) == (old.shape, old.dtype)
    }
