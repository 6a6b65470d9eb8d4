"""Sentences: CSV, TSV or JSON Lines with a header, or plain text with one sentence a line."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import chain, islice, product, tee
from pathlib import Path
from typing import Any

from ptekit.data.samples import LABEL_NAMES, SampleReader
from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.limits import TABLE_BYTES, require_within
from ptekit.preprocess import Recipe

Row = tuple[int, dict[str, Any]]

SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")
_TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "tweet", "document", "prompt", "question", "query")
_PAIR_NAMES = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis"), ("text_a", "text_b")),
    *(("text", "text_pair"), ("question", "context"), ("question", "sentence"), ("query", "passage")),
    ("question", "passage"),
)
_ANY_TEXT_NAMES = {*_TEXT_NAMES, *chain(*_PAIR_NAMES)}
_KNOWN_NAMES = {*_ANY_TEXT_NAMES, *LABEL_NAMES}
_LINES_ABOVE_HEADER = 20
_ROWS_WITH_KEYS = 10_000  # A JSON row may leave a key out.


def read(
    path: Path, reader: SampleReader, text_columns: Sequence[str], label_column: str | None
) -> Iterator[tuple[Any, Any, str]]:
    _require_table(path)
    preprocess = reader.model.preprocess
    if preprocess is None or (isinstance(preprocess, Recipe) and preprocess.medium != "text"):
        raise PtekitError(
            f"{path} holds sentences, but {reader.model.name} has no tokenizer. Pass a folder or an .npz."
        )
    return entries(path, text_columns, label_column, reader.notes)


def _require_table(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise PtekitError(
            f"cannot read {path} as data. Pass a folder, or a file ending in .npz, .npy, {', '.join(SUFFIXES)}."
        )


def entries(
    path: Path, text_columns: Sequence[str], label_column: str | None, notes: list[str]
) -> Iterator[tuple[Any, Any, str]]:
    """Give each row's text or pair of texts, its label and its place."""
    _require_table(path)
    require_within(path.stat().st_size, TABLE_BYTES, "bytes", path, "Keep some thousands of its rows.")
    wanted = [_plain(name) for name in text_columns]
    with explained(f"cannot read {path}", "Save it as UTF-8."), path.open(encoding="utf-8-sig", newline="") as file:
        rows = rows_of(path, file, wanted)
        if not (top := list(islice(rows, _ROWS_WITH_KEYS if path.suffix.lower() == ".jsonl" else 1))):
            return
        header = list(dict.fromkeys(name for _, row in top for name in row))
        texts = _text_columns(path, header, wanted)
        label = _label_column(path, [name for name in header if name not in texts], label_column, notes)
        for number, row in chain(top, rows):
            if any(isinstance(row.get(name), list | dict) for name in texts):
                raise PtekitError(f"{path}, line {number}, has a list or an object for its text. Join it into one.")
            item = [str(row.get(name) or "").strip() for name in texts]
            if any(item):
                value = row.get(label) if label else None
                value = (value.strip() or None) if isinstance(value, str) else value
                yield item[0] if len(item) == 1 else tuple(item), value, f"{path}, line {number}"


def rows_of(path: Path, file: Iterator[str], wanted: Sequence[str]) -> Iterator[Row]:
    if path.suffix.lower() == ".jsonl":
        yield from (_json_row(path, number, line) for number, line in enumerate(file, 1) if line.strip())
        return
    top = list(islice(file, _LINES_ABOVE_HEADER))
    found = _find_header(top, wanted, may_be_prose=path.suffix.lower() == ".txt" and not wanted)
    if found is None and path.suffix.lower() == ".txt" and not wanted:
        yield from ((number, {"text": line}) for number, line in enumerate(chain(top, file), 1))
        return
    if found is None:
        start = next((line.strip()[:80] for line in top if line.strip()), "")
        raise PtekitError(
            f"{path} has no column named {' or '.join(wanted or _TEXT_NAMES[:2])}. It starts with {start!r}.\n"
            "  Give it a header, or name the column with --text-column."
        )
    position, delimiter, header = found
    if not wanted and _may_be_data(top, *found):
        raise PtekitError(
            f"line {position + 1} of {path} could be its header or a row: {top[position].strip()[:80]!r}.\n"
            "  Give the table a header, and name the column with --text-column."
        )
    if twice := next((x for x in header if header.count(x) > 1 and x in (*wanted, *_KNOWN_NAMES)), None):
        raise PtekitError(f"{path} has two columns named {twice!r}. Rename or remove one.")
    number = position + 1
    try:
        for count, cells in _cells(chain(top[position + 1 :], file), delimiter, len(header)):
            number += count
            if any(cell.strip() for cell in cells[len(header) :]):
                fix = f"Quote any text that holds {delimiter!r}."
                raise PtekitError(f"{path}, line {number} has more cells than the header. {fix}")
            yield number, dict.fromkeys(header) | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        fix = "Close any quote that opens there, and write a quote inside a cell twice."
        raise PtekitError(f"{path}, line {number + 1}, starts a row that cannot be read: {error}. {fix}") from error


def _json_row(path: Path, number: int, line: str) -> Row:
    with explained(f"{path}, line {number}, is not a JSON object"):
        return number, {_plain(key): value for key, value in json.loads(line).items()}


def _find_header(
    lines: Sequence[str], wanted: Sequence[str], *, may_be_prose: bool
) -> tuple[int, str, list[str]] | None:
    """Find the line, and the delimiter, that name a text column and the most others that we know."""
    texts = set(wanted) or _ANY_TEXT_NAMES
    first = next((position for position, line in enumerate(lines) if line.strip()), 0)
    ranked: dict[tuple[int, ...], tuple[int, str, list[str]]] = {}
    for (position, line), delimiter in product(enumerate(lines), "\t,;|"):
        header = _names(line, delimiter)
        known = len({*texts, *LABEL_NAMES} & set(header))
        is_prose = may_be_prose and known < 2 and (position, delimiter) != (first, "\t")
        if texts & set(header) and not is_prose:
            ranked.setdefault((known, -position, len(header)), (position, delimiter, header))
    return ranked[max(ranked)] if ranked else None


def _may_be_data(lines: Sequence[str], position: int, delimiter: str, header: list[str]) -> bool:
    """A label such as "question" is also a column's name. Then a full row stands above it, or it comes again below."""
    if len(header) < 2 or len(named := [i for i, name in enumerate(header) if name in _KNOWN_NAMES]) != 1:
        return False
    rows = [_names(line, delimiter) for line in lines]
    above = [row for row in rows[:position] if any(row)][-1:]
    below = [row for row in rows[position:] if len(row) == len(header) and row != header]
    is_repeated = any(row[named[0]] == header[named[0]] for row in below)
    return is_repeated or any(len(row) == len(header) and all(row) for row in above)


def _names(line: str, delimiter: str) -> list[str]:
    if len(line) > csv.field_size_limit():  # With another delimiter, it would be one cell.
        return []
    return [_plain(x) for _, cells in _cells([line], delimiter) for x in cells]


def _cells(lines: Iterable[str], delimiter: str, width: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Give each row with its count of lines. `width` is the header's."""
    if delimiter == "\t":
        yield from _tabbed_cells(iter(lines), width)
        return
    read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    lines, behind = tee(lines)
    rows, done = read(lines), 0
    for cells in rows:
        own, done = list(islice(behind, rows.line_num - done)), rows.line_num
        if len(own) > 1:  # A stray quote would otherwise swallow the rows after it.
            next(read(own, strict=True))
        yield len(own), cells


def _tabbed_cells(lines: Iterator[str], width: int) -> Iterator[tuple[int, list[str]]]:
    """Many such files quote nothing. So quotes hold a tab or a line break only where the row has no other reading."""
    (lines,) = tee(lines, 1)
    while True:
        ahead, own = copy(lines), list(islice(lines, 1))
        if not own:
            return
        cells = [
            _unquoted(x) for x in next(csv.reader(own, "excel-tab", skipinitialspace=True, quoting=csv.QUOTE_NONE))
        ]
        with suppress(csv.Error):
            quoted = next(rows := csv.reader(ahead, "excel-tab", strict=True))
            spanned = [*own, *islice(copy(lines), rows.line_num - 1)]
            if len(quoted) == width and any(line.count("\t") + 1 != width for line in spanned):
                own, cells = [*own, *islice(lines, rows.line_num - 1)], quoted
        yield len(own), cells


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


def _text_columns(path: Path, header: Sequence[str], wanted: Sequence[str]) -> Sequence[str]:
    if wanted:
        return [_column(path, header, name) for name in wanted]
    choices: list[Sequence[str]] = [pair for pair in _PAIR_NAMES if set(pair) <= set(header)]
    choices = choices or [[name] for name in header if name in _TEXT_NAMES]
    if len(choices) != 1:
        raise PtekitError(f"cannot tell which column of {path} is the text: {', '.join(header)}. Use --text-column.")
    return choices[0]


def _label_column(path: Path, others: Sequence[str], wanted: str | None, notes: list[str]) -> str | None:
    if wanted is not None:
        return _column(path, others, _plain(wanted))
    choices = ["label"] if "label" in others else [name for name in others if name in LABEL_NAMES]
    if len(choices) > 1:
        raise PtekitError(f"cannot tell which column of {path} is the label: {', '.join(choices)}. Use --label-column.")
    if not choices and any(others):
        notes.append(f"No column of {path.name} is named label, so none was used. Name one with --label-column.")
    return choices[0] if choices else None


def _column(path: Path, header: Sequence[str], name: str) -> str:
    if name not in header:
        raise PtekitError(f"{path} has no column {name!r}. {did_you_mean(name, header)}")
    return name


def _plain(name: str) -> str:
    return name.strip().casefold()
