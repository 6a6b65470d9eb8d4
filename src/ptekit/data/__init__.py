"""From a path or an iterable to samples that fit the program. Each format has a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ptekit.binary import FORWARD
from ptekit.data import folder, npz, table, text
from ptekit.data.batching import Piece, Sample, join_rows
from ptekit.data.labels import Classes
from ptekit.data.samples import SampleReader
from ptekit.data.sampling import Spool, reservoir, thinned
from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike
from ptekit.invent import invent_inputs
from ptekit.language.spec import ENCODE

if TYPE_CHECKING:  # `run` needs none of the tracer, which takes seconds to import.
    from ptekit.capture import Captured

DataSource = PathLike | Iterable[Any]

RANDOM = "random"
MOST_SCANNED = 10_000
"""How many samples are drawn from an iterable, which may be endless."""
_TUNING_CALLS = 128
_LEAST_TO_SPLIT = 64  # Of fewer samples, the ranges need all.
_SELECTED = 1000
_RANDOM_SAMPLES = 16


@dataclass(frozen=True)
class Dataset:
    """A seeded random selection from the user's data. Samples are read from disk each time that they are needed."""

    sources: Sequence[Callable[[], Iterable[Piece]]]
    reader: SampleReader
    is_random: bool = False

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.reader.notes))

    def __iter__(self) -> Iterator[Sample]:
        return self._samples(self.sources)

    def for_tuning(self) -> Iterator[Sample]:
        """Calibration and the search read from the end, so that the check starts on samples that they did not see."""
        return islice(self._samples(self.sources[self._held_out :][::-1]), _TUNING_CALLS)

    @cached_property
    def unseen_calls(self) -> int:
        """How many of the first calls hold no sample that tuning reads."""
        rows = next(iter(self)).rows or 1
        return max(self._held_out, len(self.sources) - _TUNING_CALLS * rows) // rows

    @property
    def _held_out(self) -> int:
        return len(self.sources) // 4 if len(self.sources) >= _LEAST_TO_SPLIT and not self.is_random else 0

    def _samples(self, sources: Iterable[Callable[[], Iterable[Piece]]]) -> Iterator[Sample]:
        return join_rows(chain.from_iterable(source() for source in sources), self.reader.signature)


def open_all(
    data: DataSource | None,
    methods: Mapping[str, Captured],
    wanted: int | None,
    text_columns: Sequence[str],
    label_column: str | None,
) -> dict[str, Dataset]:
    has_encoder = ENCODE in methods and methods[ENCODE].model.language
    given = _by_method(data, [ENCODE] if has_encoder else methods).items()
    return {name: open_data(x, methods[name], wanted, text_columns, label_column) for name, x in given if x is not None}


def _by_method(data: DataSource | None, names: Collection[str]) -> Mapping[str, DataSource | None]:
    """With several methods, a dict gives each its own data. Other data is for `forward`, or if random for all."""
    if len(names) == 1 and not (isinstance(data, Mapping) and list(data) == list(names)):
        return dict.fromkeys(names, data)
    if data is None or (isinstance(data, str) and data == RANDOM):
        return dict.fromkeys(names, data)
    given = data if isinstance(data, Mapping) else {FORWARD: data}
    if not set(given) <= set(names):
        raise PtekitError(
            f"say which method the data is for: pass data= as a dict, with keys among {', '.join(names)}."
        )
    for source in given.values():
        require_readable(source)
    return {name: given.get(name) for name in names}


def require_readable(data: DataSource | None, *, names_columns: bool = False) -> None:
    """Catch a mistyped path before the model is loaded."""
    paths = [
        Path(x) for x in (data.values() if isinstance(data, Mapping) else [data]) if isinstance(x, str | os.PathLike)
    ]
    if names_columns and not any(path.suffix.lower() in table.SUFFIXES for path in paths):
        raise UsageError("--text-column and --label-column are for a table. Pass one as --data, or leave them out.")
    if isinstance(data, str | os.PathLike) and data != RANDOM and not Path(data).expanduser().exists():
        raise PtekitError(f"the data {data} does not exist. Pass a folder, a table of sentences or an .npz file.")


def open_data(
    data: DataSource,
    captured: Captured,
    wanted: int | None = None,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
) -> Dataset:
    """Select samples evenly from all of `data`, so that its order does not matter: 1,000, or `wanted` if more."""
    size = max(_SELECTED, wanted or 0)
    most_read = max(size, MOST_SCANNED)
    text_columns = [text_columns] if isinstance(text_columns, str) else text_columns
    reader = SampleReader(captured.model, captured.signature, Classes.of(captured))
    language = captured.model.language
    if language and not language.spec.has_encoder and not (isinstance(data, str) and data == RANDOM):
        passages = reservoir(text.read(data, language.spec, reader, text_columns), size)
        dataset = Dataset([partial(list, [piece]) for piece in passages], reader)
    elif not isinstance(data, str | os.PathLike):
        items = [data] if isinstance(data, Tensor | np.ndarray | Mapping) or _are_columns(data, reader) else data
        spread = thinned(items, most_read)
        dataset = _from_stream(items, reader, size) if spread is None else _from_stream(spread, reader, size, None)
    elif data == RANDOM:
        made_up = [partial(_random_piece, captured, seed) for seed in range(_RANDOM_SAMPLES)]
        dataset = Dataset(made_up, reader, is_random=True)
    elif Path(data).suffix.lower() == ".npz":
        rows = npz.read(Path(data).expanduser(), captured.signature, most_read, reader.notes)
        dataset = _from_stream(rows, reader, size, None)
    elif Path(data).suffix.lower() == ".npy":
        dataset = _from_stream(npz.read_rows(Path(data).expanduser(), most_read), reader, size, None)
    else:
        path = Path(data).expanduser()
        entries = folder.read(path, reader) if path.is_dir() else table.read(path, reader, text_columns, label_column)
        dataset = Dataset([partial(reader.read_item, *entry) for entry in reservoir(entries, size)], reader)
    if next(iter(dataset), None) is None:
        raise PtekitError("the data holds no samples. A generator may be used up, or a loader may drop its only batch.")
    return dataset


def _are_columns(data: Any, reader: SampleReader) -> bool:
    """Tell `(X, y)`, which is one batch, from a tuple of batches."""
    if not isinstance(data, tuple | list) or not 1 < len(data) <= len(reader.model.arguments()) + 1:
        return False
    is_list_of_labels = isinstance(data[-1], list) and all(isinstance(x, int | float | str) for x in data[-1])
    data = (*data[:-1], np.array(data[-1])) if is_list_of_labels else data
    if not all(isinstance(x, Tensor | np.ndarray) and x.ndim for x in data):
        return False
    if len({len(x) for x in data}) != 1:
        return False
    # No array alone is a sample for two arguments, and one number a row is no batch for a model that takes more.
    taken = reader.signature.inputs[0].shape
    ends_in_labels = data[-1].shape[1:] == (1,) != data[0].shape[1:] and len(taken) == 2 and taken[1] != 1
    return len({x.ndim for x in data}) > 1 or len(reader.model.args) > 1 or ends_in_labels


def _from_stream(
    items: Iterable[Any], reader: SampleReader, size: int, most_scanned: int | None = MOST_SCANNED
) -> Dataset:
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise PtekitError(f"data is a {type(items).__name__}. Pass an iterable of samples, or a path.")
    pieces = chain.from_iterable(reader.read(item, f"item {index} of the data") for index, item in enumerate(items))
    spool = Spool(islice(pieces, most_scanned), size)
    if spool.seen == most_scanned:
        reader.notes.append(
            f"Only the first {most_scanned:,} samples of the data were looked at. If it is sorted, shuffle it."
        )
    return Dataset(spool.sources(), reader)


def _random_piece(captured: Captured, seed: int) -> list[Piece]:
    return [Piece(invent_inputs(captured, np.random.default_rng([1, seed]), [x.shape for x in captured.graph.example]))]
