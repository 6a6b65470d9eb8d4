"""State that a model keeps in attributes. torch.export follows only writes into buffers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from ptekit.python_state import REGISTRIES
from ptekit.tensors import Tensors, fresh_copies, tensors_in, with_tensors

Attribute = tuple[str, str]
"""A module's path, and the attribute's name."""

_NUMBERS = {int: torch.int64, float: torch.float64}


def make_buffers(module: nn.Module, state: Collection[Attribute], floats: Collection[Attribute]) -> None:
    """Give each tensor or number of a borrowed module's `state` a buffer. `floats` may start as integers."""
    for path, name in state:
        part = module.get_submodule(path)
        value = float(getattr(part, name)) if (path, name) in floats else getattr(part, name)
        tensors = [torch.tensor(value, dtype=_NUMBERS[type(value)])] if type(value) in _NUMBERS else tensors_in(value)
        for index, x in enumerate(fresh_copies(tensors)):
            part.register_buffer(_buffer_name(name, index), x)


def trace_assignments(
    module: nn.Module, state: Collection[Attribute], call: Callable[[], Any]
) -> tuple[Any, set[Attribute]]:
    """Call, and turn each assignment to a buffer or to `state` into a write.

    Also give the other attributes whose tensors changed and kept their shapes.
    """
    originals = {(path, name): getattr(module.get_submodule(path), name) for path, name in state}
    for (path, name), value in originals.items():
        part = module.get_submodule(path)
        stores = [getattr(part, _buffer_name(name, index)) for index in range(len(tensors_in(value)) or 1)]
        vars(part)[name] = stores[0] if type(value) in _NUMBERS else with_tensors(value, stores)
    buffers, before = _buffers(module), _plain(module)
    versions = {id(x): x._version for tensors in before.values() for x in tensors if not x.is_inference()}
    result = call()
    stored = buffers | {key: before[key] for key in state}
    if assigned := _changed(stored, _buffers(module) | _plain(module), versions={}):
        # Any of these may be a buffer's old value, or a view of it.
        result = with_tensors(result, (x.clone() for x in tensors_in(result)))
        for key, copies in {key: [x.clone() for x in new] for key, new in assigned.items()}.items():
            for store, new in zip(stored[key], copies, strict=True):
                store.copy_(new)
            if key in buffers:
                setattr(module.get_submodule(key[0]), key[1], buffers[key][0])
    changed = set(_changed(before, _plain(module), versions)).difference(state)
    for (path, name), value in originals.items():
        vars(module.get_submodule(path))[name] = value
    return result, changed


def numbers_in(module: nn.Module) -> dict[Attribute, int | float]:
    return {key: value for key, value in _attributes(module).items() if type(value) in _NUMBERS}


def _buffer_name(name: str, index: int) -> str:
    return f"{name}_state{index}"


def _attributes(module: nn.Module) -> dict[Attribute, Any]:
    parts = module.named_modules()
    return {(path, name): x for path, part in parts for name, x in vars(part).items() if name not in REGISTRIES}


def _buffers(module: nn.Module) -> dict[Attribute, Tensors]:
    parts = module.named_modules()
    return {(path, name): (x,) for path, part in parts for name, x in part.named_buffers(recurse=False)}


def _plain(module: nn.Module) -> dict[Attribute, Tensors]:
    found = {}
    for key, value in _attributes(module).items():
        try:
            found[key] = tensors_in(value)
        except RecursionError:
            continue  # A container that holds itself.
    return {key: tensors for key, tensors in found.items() if tensors}


def _changed(
    before: dict[Attribute, Tensors], after: dict[Attribute, Tensors], versions: dict[int, int]
) -> dict[Attribute, Tensors]:
    """Select the new values that would fit in the old ones' place. With `versions`, writes count too."""
    return {
        key: new
        for key, old in before.items()
        if len(new := after.get(key, old)) == len(old)
        and all(map(_fits, old, new))
        and any(
            a is not b or (id(a) in versions and versions[id(a)] != a._version) for a, b in zip(old, new, strict=True)
        )
    }


def _fits(old: Tensor, new: Tensor) -> bool:
    return all(isinstance(size, int) for size in new.shape) and (new.shape, new.dtype) == (old.shape, old.dtype)
