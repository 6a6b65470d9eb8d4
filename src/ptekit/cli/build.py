"""`ptekit build`: its table."""

from __future__ import annotations

from collections.abc import Iterator

from ptekit.fleet.build import Entry, Manifest
from ptekit.report.terminal import Row, size_text


def manifest_rows(manifest: Manifest) -> Iterator[Row]:
    cells = [(entry.name, *_figures(entry)) for entry in manifest.exports]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for entry, row in zip(manifest.exports, cells, strict=True):
        yield entry.status, "  ".join(map(str.ljust, row, widths)).rstrip()
    for entry in manifest.failures:
        yield "Error", f"{entry.name}: {entry.error}"


def _figures(entry: Entry) -> tuple[str, ...]:
    program = [own.bytes for name, own in entry.files.items() if name.endswith((".pte", ".ptd"))]
    size = size_text(sum(program)) if program else "" if entry.error else "dry run"
    quality = "; ".join(f"{x.metric} {x.before:.1f} -> {x.after:.1f}" for x in entry.accuracy)
    quality = quality or ("" if entry.sqnr_db is None else f"{entry.sqnr_db:.1f} dB")
    return size, quality, f"{entry.evidence or ''}" + ", check FAILED" * (entry.passed is False)
