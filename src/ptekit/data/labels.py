"""Match the labels in the data to the model's classes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ptekit.errors import PtekitError, did_you_mean

if TYPE_CHECKING:  # `run` needs none of the tracer, which takes seconds to import.
    from ptekit.capture import Captured


@dataclass(frozen=True)
class Classes:
    count: int
    names: tuple[str, ...]

    @classmethod
    def of(cls, captured: Captured) -> Classes | None:
        """Find the classes, if the first output has one row of scores a sample and top-1 is the metric."""
        model, scores = captured.model, captured.graph.output_values()[0]
        if model.metric or model.multi_label or not scores.is_floating_point() or scores.ndim not in (1, 2):
            return None
        count = scores.shape[-1]
        if captured.has_varying_rows:
            return None
        if not isinstance(count, int) or count < 2 or (scores.ndim == 1 and model.labels is None):
            return None
        return cls(count, tuple(model.labels) if model.labels and len(model.labels) == count else ())

    def index(self, label: Any) -> int | None:
        """Read a class name, a class index or a one-hot row. Other tensors are targets of another task: give None."""
        if not isinstance(label, str):
            values = torch.as_tensor(label).flatten().double()
            if len(values) == self.count and values.sum() == values.max() == 1:
                return int(values.argmax())
            if len(values) != 1 or values != values.round():
                return None
            label = int(values)
        found = self._find(label)
        if found is None:
            names = f" or a class name. {did_you_mean(str(label), self.names)}" if self.names else "."
            raise PtekitError(
                f"the label {label!r} fits no one class. Leave the labels out, or use 0 to {self.count - 1}{names}"
            )
        return found

    def index_folders(self, folders: Collection[str]) -> dict[str, int]:
        """Map sub-folders to classes. The result is empty if their names have nothing to do with the classes."""
        found = {name: self._find(name) for name in folders}
        if None in found.values() and len(folders) == self.count:
            in_order = {name: index for index, name in enumerate(sorted(folders))}
            if all(name.isdigit() or found[name] in (None, index) for name, index in in_order.items()):
                return in_order
        if all(index is None for index in found.values()):
            return {}
        return {name: self.index(name) or 0 for name in folders}

    def are_named_by(self, folders: Collection[str]) -> bool:
        return bool(folders) and None not in map(self._find, folders)

    def have_names(self, folders: Collection[str]) -> bool:
        """Numbers do not count: deep in a tree they are as likely to be months or cameras."""
        return all(not name.isdigit() and self._by_name.get(_plain(name)) is not None for name in folders)

    def _find(self, label: str | int) -> int | None:
        if isinstance(label, str):
            if _plain(label) in self._by_name:
                return self._by_name[_plain(label)]
            number = re.fullmatch(r"\s*(\d+)(?:[.,]0+)?\s*", label)
            label = int(number[1]) if number else -1
        return label if 0 <= label < self.count else None

    @cached_property
    def _by_name(self) -> dict[str, int | None]:
        """Index whole names, and the synonyms in names such as "tabby, tabby cat". A shared one gives None."""
        synonyms: dict[str, int | None] = {}
        whole: dict[str, int | None] = {}
        for index, name in enumerate(self.names):
            for table, keys in ((whole, [name]), (synonyms, name.split(","))):
                for key in map(_plain, keys):
                    table[key] = index if table.get(key, index) == index else None
        return synonyms | whole


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())
