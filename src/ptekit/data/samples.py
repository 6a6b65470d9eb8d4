"""Read one sample, in any of the forms that people pass, into the program's inputs and a label."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Number
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from ptekit.data.batching import Piece, split
from ptekit.data.labels import Classes
from ptekit.errors import PtekitError, describe
from ptekit.models.model import Model
from ptekit.preprocess import Recipe
from ptekit.preprocess.media import read_image
from ptekit.signature import Signature
from ptekit.tensors import Tensors, tensors_in, tiled, with_tensors

LABEL_NAMES = ("label", "labels", "target", "targets", "class", "category", "sentiment", "y")

_RAW = (str, os.PathLike, Image.Image)


@dataclass(frozen=True)
class SampleReader:
    model: Model
    signature: Signature
    classes: Classes | None
    notes: list[str] = field(default_factory=list)
    """What the report should say about how the data was read."""

    def read(self, sample: Any, origin: str) -> list[Piece]:
        """Read an item of an iterable: tensors, or a text or picture for the model's preprocessing."""
        if self.model.preprocess and isinstance(sample, Mapping) and self.signature.inputs[0].name not in sample:
            sample = _item_and_label(sample, origin)
        first, *rest = sample if isinstance(sample, list | tuple) and sample else [sample]
        if self.model.preprocess and len(rest) <= 1:
            if len(rest) == 1 and isinstance(rest[0], str) and self._takes_pairs_and_no_labels:
                return self.read_item((first, rest[0]), None, origin)
            if isinstance(first, _RAW):
                return self.read_item(first, rest[0] if rest else None, origin)
            if isinstance(first, list | tuple) and all(isinstance(item, _RAW) for item in first):  # A loader's batch.
                if rest and isinstance(rest[0], str | Number):  # With one label, it is a pair of texts.
                    return self.read_item(tuple(first), rest[0], origin)
                pairs = zip(first, rest[0] if rest else [None] * len(first), strict=False)
                return [piece for item, label in pairs for piece in self.read_item(item, label, origin)]
        with _blaming(origin):
            return self._pieces(*self._tensors(sample))

    def read_item(self, item: Any, label: Any, origin: str) -> list[Piece]:
        """Read a text, a pair of texts, a picture or a file through the model's preprocessing."""
        preprocess = self.model.preprocess
        assert preprocess is not None
        with _blaming(origin):
            if isinstance(preprocess, Recipe):
                inputs = self.signature.convert(preprocess.prepare(item, self.signature.inputs[0], may_cut=True))
            else:
                inputs, _ = self._tensors(preprocess(read_image(item) if isinstance(item, Path) else item))
            return self._pieces(inputs, label)

    @property
    def _example_has_infinity(self) -> bool:
        return bool(tensors_in((self.model.args, self.model.kwargs))[0].isinf().any())

    @property
    def _takes_pairs_and_no_labels(self) -> bool:
        own = self.model
        is_text = isinstance(own.preprocess, Recipe) and own.preprocess.medium == "text"
        return is_text and not (self.classes or own.metric or own.has_text_labels or own.multi_label)

    def _tensors(self, sample: Any) -> tuple[Tensors, Any]:
        own = self.model.arguments()
        names = list(own)[: len(self.model.args) or None]
        items = list(sample) if isinstance(sample, list | tuple) else [sample]
        if len(items) == 2 and isinstance(items[0], list | tuple) and isinstance(own[names[0]], Tensor):
            items = [*items[0], items[1]] if len(items[0]) == len(names) > 1 else items  # As in ((user, item), label).
        is_by_name = bool(items) and isinstance(items[0], Mapping)
        if is_by_name and (not isinstance(own[names[0]], Mapping) or self.signature.inputs[0].name in items[0]):
            given, rest = dict(items[0]), items[1:]
            rest += [value for key, value in given.items() if str(key).lower() in LABEL_NAMES and key not in own]
        elif len(items) in (len(names), len(names) + 1):
            given, rest = dict(zip(names, items, strict=False)), items[len(names) :]
            given |= self._from_example({name: value for name, value in own.items() if name not in given}, items[0])
        else:
            raise PtekitError(f"it has {len(items)} parts. A sample holds {', '.join(names)}, and then a label or not.")
        return self.signature.pick(self.signature.name_leaves((), given)), rest[0] if rest else None

    def _from_example(self, kwargs: dict[str, Any], first: Any) -> dict[str, Any]:
        """Fill in the keyword arguments that a tuple cannot carry, with as many rows as the sample has."""
        if not (tensors := tensors_in(kwargs)):
            return kwargs
        self.notes.append("The samples are not dicts, so keyword arguments kept the example's values.")
        own = tensors_in(self.model.args)[0]
        rows = first.shape[:1] if getattr(first, "ndim", None) == own.ndim else (1,)
        resized = (tiled(x, (*rows, *x.shape[1:])) if x.shape[:1] == own.shape[:1] and x.ndim else x for x in tensors)
        return dict(with_tensors(kwargs, resized))

    def _pieces(self, inputs: Tensors, label: Any) -> list[Piece]:
        for number, (spec, x) in enumerate(zip(self.signature.inputs, inputs, strict=True)):
            # A later input may be an additive mask.
            if x.isnan().any() or (x.isinf().any() and not number and not self._example_has_infinity):
                raise PtekitError(f"{spec.name} holds NaN or infinity, which spoils every range and metric. Remove it.")
        pieces = split(inputs, label, self.signature)
        return [replace(piece, labels=self._class_indices(piece.labels)) for piece in pieces]

    def _class_indices(self, labels: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        if self.model.metric or self.model.has_text_labels or labels is None:
            return labels
        indices = tuple(self.classes.index(label) for label in labels) if self.classes else (None,)
        if None in indices and any(label is not None for label in labels):
            self.notes.append("The labels were not used: they are no classes of this model, and it has no metric.")
        return None if None in indices else indices


def _item_and_label(row: Mapping[Any, Any], origin: str) -> Any:
    """Read a row of a Hugging Face dataset. One that holds no text or picture stays as it is."""
    labels = [key for key in row if str(key).lower() in LABEL_NAMES]
    raw = [key for key, value in row.items() if isinstance(value, _RAW) and key not in labels]
    raw = [key for key in raw if isinstance(row[key], Image.Image)] or raw
    if len(raw) > 1:
        raise PtekitError(f"{origin}: any of {', '.join(map(str, raw))} could be the input. Pass (input, label).")
    return (row[raw[0]], *(row[key] for key in labels[:1])) if raw else row


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PtekitError(f"{origin}: {describe(error)}") from error
