"""Running text for a causal language model, cut into passages."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptekit.data import table
from ptekit.data.batching import Piece
from ptekit.data.samples import SampleReader
from ptekit.errors import PtekitError, explained
from ptekit.files import files_under
from ptekit.language.spec import Generation
from ptekit.language.text import tokenizer_of
from ptekit.preprocess.text import whole_text

PASSAGE_TOKENS = 256
MOST_CHARACTERS = 4_000_000
_MOST_ITEMS = 10_000
_PLAIN = frozenset({".txt", ".md", ".raw"})


def read(data: Any, spec: Generation, reader: SampleReader, text_columns: Sequence[str]) -> Iterator[Piece]:
    """Texts run into one another, as they do in training."""
    if isinstance(data, str | os.PathLike):
        data = _texts(Path(data).expanduser(), reader, text_columns)
    texts, runs, size = [], [], 0
    is_flat = isinstance(data, list | tuple) and bool(data) and isinstance(data[0], Integral)
    for item in _items([data] if is_flat or isinstance(data, Tensor | np.ndarray | Mapping) else data):
        if isinstance(item, str):
            texts.append(item[: MOST_CHARACTERS - size])
        else:
            runs += _ids(item, spec)
        if (size := size + (len(item) if isinstance(item, str) else 0)) >= MOST_CHARACTERS:
            reader.notes.append(f"Only the first {MOST_CHARACTERS:,} characters of the data were looked at.")
            break
    length = min(PASSAGE_TOKENS, spec.context)
    passages = [run[start : start + length] for run in runs for start in range(0, len(run), length)]
    if (text := "\n".join(texts)).strip():
        encoding = tokenizer_of(spec).encode(whole_text(text))
        # Many models need their first token at the start of every passage.
        first = encoding.ids[: encoding.special_tokens_mask[0]]
        ids, step = encoding.ids[len(first) :], length - len(first)
        passages += [first + ids[start : start + step] for start in range(0, len(ids), step)]
    if not (passages := [ids for ids in passages if len(ids) > 1]):
        raise PtekitError("the data holds no text of two tokens or more. Pass some pages of running text.")
    return (Piece((torch.tensor([ids]),)) for ids in passages)


def _texts(path: Path, reader: SampleReader, text_columns: Sequence[str]) -> Iterator[str]:
    if not path.is_dir() and (path.suffix.lower() not in _PLAIN or text_columns):
        rows = table.entries(path, text_columns, None, [])
        yield from (item if isinstance(item, str) else " ".join(item) for item, _, _ in rows)
        return
    for file in files_under(path, _PLAIN):
        with explained(f"cannot read {file}", "Save it as UTF-8."), file.open(encoding="utf-8-sig") as stream:
            yield stream.read(MOST_CHARACTERS)


def _items(data: Iterable[Any]) -> Iterator[Any]:
    """Open up dicts, and a loader's batches of texts."""
    for item in islice(data, _MOST_ITEMS):
        if isinstance(item, Mapping):
            mask = item.get("attention_mask")
            item = next((item[key] for key in ("input_ids", "tokens", "text") if key in item), None)
            if mask is not None:
                yield from _unpadded(item, mask)
                continue
        if isinstance(item, list | tuple) and item and not isinstance(item[0], Integral):
            yield from item if isinstance(item[0], str) else item[:1]
        else:
            yield item


def _unpadded(ids: Any, mask: Any) -> list[Tensor]:
    with explained("a sample's attention_mask does not fit its input_ids"):
        rows = zip(ids, mask, strict=True) if np.ndim(ids[0]) else [(ids, mask)]
        return [torch.as_tensor(own)[torch.as_tensor(kept).bool()] for own, kept in rows]


def _ids(item: Any, spec: Generation) -> list[list[int]]:
    with explained("a sample of the data is neither text nor token ids", "Pass strings, or tensors of ids."):
        ids = torch.atleast_2d(torch.as_tensor(item))
    if ids.is_floating_point() or ids.ndim > 2 or not ((ids >= 0) & (ids < spec.vocabulary)).all():
        raise PtekitError(f"a sample of the data must be text, or rows of token ids below {spec.vocabulary}.")
    return list(ids.tolist())
