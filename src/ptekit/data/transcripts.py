"""What is said in a folder's recordings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from ptekit.data.table import rows_of
from ptekit.errors import PtekitError, explained

_TEXT_NAMES = ("transcription", "transcript", "text", "sentence")


def transcripts(root: Path, recordings: Sequence[Path]) -> dict[Path, str]:
    """Read `NAME.txt` beside a recording, LibriSpeech's `*.trans.txt`, or Hugging Face's `metadata.csv` or `.jsonl`."""
    by_stem = {file.with_suffix(""): file for file in recordings}
    found: dict[Path, str] = {}
    for file in (x for folder in {root, *(own.parent for own in recordings)} for x in sorted(folder.iterdir())):
        with explained(f"cannot read the transcripts in {file}", "Save it as UTF-8."):
            found |= {by_stem[stem]: text.strip() for stem, text in _entries(file) if stem in by_stem}
    return found


def _entries(file: Path) -> Iterator[tuple[Path, str]]:
    name = file.name.lower()
    if name.startswith(".") or not (name.endswith(".txt") or name in ("metadata.csv", "metadata.jsonl")):
        return
    with file.open(encoding="utf-8-sig", newline="") as lines:
        if name.endswith(".trans.txt"):
            yield from ((file.parent / stem, " ".join(words)) for stem, *words in filter(None, map(str.split, lines)))
        elif name.endswith(".txt"):
            yield file.with_suffix(""), " ".join(lines.read().split())
        else:
            for _, cells in rows_of(file, lines, ["file_name"]):
                column = next((key for key in _TEXT_NAMES if key in cells), None)
                if column is None or "file_name" not in cells:
                    raise PtekitError(f"{file} needs the columns file_name and {_TEXT_NAMES[0]}.")
                if cells["file_name"] and cells[column] is not None:
                    yield (file.parent / cells["file_name"].strip()).with_suffix(""), str(cells[column])
