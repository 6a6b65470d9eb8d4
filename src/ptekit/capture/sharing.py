"""State that several methods have in common. Each may write it, or only read what another wrote."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ptekit.capture.attributes import Attribute

Place = tuple[int, str]
"""A module's identity and the name of its attribute, whichever path a method reaches it by."""


@dataclass
class SharedState:
    """Filled as the methods are captured. A method that was captured before the last entry must be again."""

    attributes: set[Place] = field(default_factory=set)
    """Plain attributes, of which a capture makes buffers."""
    floats: set[Place] = field(default_factory=set)
    names: dict[Place | int, str] = field(default_factory=dict)
    """Each buffer's name in the program, by the identity of its tensor, or by its place if a capture made it."""

    def size(self) -> int:
        return len(self.attributes) + len(self.floats) + len(self.names)

    def add_attributes(self, module: nn.Module, state: Collection[Attribute], floats: Collection[Attribute]) -> None:
        self.attributes |= {_place(module, *attribute) for attribute in state}
        self.floats |= {_place(module, *attribute) for attribute in floats}

    def name(self, module: nn.Module, path: str, *, is_written: bool) -> str | None:
        """Give the name in the program of the tensor at `path`, if that is state."""
        owner, _, name = path.rpartition(".")
        try:
            held = getattr(module.get_submodule(owner), name, None)
        except AttributeError:  # A constant that the trace made.
            return None
        key = _place(module, owner, name) if held is None else id(held)
        return self.names.setdefault(key, f"state_{len(self.names)}") if is_written else self.names.get(key)


def within(module: nn.Module, places: Collection[Place]) -> frozenset[Attribute]:
    paths = {id(part): path for path, part in module.named_modules()}
    return frozenset((paths[owner], name) for owner, name in places if owner in paths)


def has_aliases(module: nn.Module) -> bool:
    """A graph takes two tensors with one storage for unrelated ones."""
    held = [*module.buffers(), *(x for part in module.modules() for x in vars(part).values() if type(x) is Tensor)]
    storages = [x.untyped_storage().data_ptr() for x in set(held) if x.numel() and x.layout is torch.strided]
    return len(set(storages)) < len(storages)


def _place(module: nn.Module, path: str, name: str) -> Place:
    return id(module.get_submodule(path)), name
