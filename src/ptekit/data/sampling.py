"""Take an even, repeatable sample from a stream in one pass."""

from __future__ import annotations

import os
import pickle
import random
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ptekit.data.batching import Piece
from ptekit.errors import explained

T = TypeVar("T")

_MOST_SPOOLED_BYTES = 1 << 30
_LEAST_SPOOLED = 16


def _slots(items: Iterable[T], size: int) -> Iterator[tuple[int, T]]:
    """Reservoir sampling: yield each item that is kept for now, with the slot whose content it replaces."""
    rng = random.Random(0)
    for index, item in enumerate(items):
        slot = index if index < size else rng.randrange(index + 1)
        if slot < size:
            yield slot, item


def _shuffled(items: Iterable[T]) -> list[T]:
    result = list(items)
    random.Random(0).shuffle(result)
    return result


def reservoir(items: Iterable[T], size: int) -> list[T]:
    return _shuffled(dict(_slots(items, size)).values())


def positions(count: int, most: int) -> Sequence[int]:
    """Choose up to `most` evenly, in rising order."""
    return range(count) if count <= most else sorted(random.Random(0).sample(range(count), most))


def thinned(items: Any, most: int) -> Iterable[Any] | None:
    """Give about `most` samples from all over data that can be indexed, or None if it can be read only in order."""
    if isinstance(items, DataLoader):
        if isinstance(items.dataset, IterableDataset) or not isinstance(items.dataset, Sized):
            return None
        if len(items.dataset) <= most:
            return islice(items, most)  # Its sampler may be endless.
        # Single samples, since a few whole batches of sorted data would hold a few classes.
        is_batched = items.batch_sampler is not None
        drawn = chain.from_iterable(items.batch_sampler) if is_batched else items.sampler  # type: ignore[arg-type]
        order = list(islice(drawn, len(items.dataset)))
        samples = (items.dataset[order[index]] for index in positions(len(order), most))
        return (items.collate_fn([x] if is_batched else x) for x in samples)
    if isinstance(items, Sized) and hasattr(items, "__getitem__") and not isinstance(items, IterableDataset):
        if isinstance(items, Iterable) and len(items) <= most:
            return items  # A pandas column is indexed by its own labels.
        return (items[index] for index in positions(len(items), most))
    return None


class Spool:
    """A sample of tensors in a nameless temporary file: a generator runs only once, and memory must not grow."""

    def __init__(self, pieces: Iterator[Piece], size: int) -> None:
        self.seen = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, tuple[int, int]] = {}
        if (first := next(pieces, None)) is None:
            return
        affordable = _MOST_SPOOLED_BYTES // max(1, sum(x.nbytes for x in first.inputs))
        for slot, piece in _slots(self._counted(chain([first], pieces)), min(size, max(affordable, _LEAST_SPOOLED))):
            self._store(slot, pickle.dumps(piece))

    def sources(self) -> list[Callable[[], list[Piece]]]:
        return _shuffled(partial(self._load, *place) for place in self._places.values())

    def _counted(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self.seen += 1
            yield piece

    def _store(self, slot: int, content: bytes) -> None:
        start, room = self._places.get(slot, (0, 0))
        if len(content) > room:
            # Some room to spare, so that the next piece for this slot fits although its pickle varies in length.
            start, room = max((sum(place) for place in self._places.values()), default=0), len(content) + 256
        with explained(f"cannot keep the data in {tempfile.gettempdir()}", "Free some room there, or set TMPDIR."):
            self._file.seek(start)
            self._file.write(content)
            self._file.flush()
        self._places[slot] = start, room

    def _load(self, start: int, room: int) -> list[Piece]:
        return [pickle.loads(os.pread(self._file.fileno(), room, start))]
