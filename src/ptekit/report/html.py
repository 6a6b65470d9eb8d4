"""A report as one page that needs no network. Jinja escapes every name in it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import jinja2

from ptekit.report import Layer, Report
from ptekit.report.terminal import printable, report_rows, size_text

_DEPTHS = 7
_BEST_DB = 60


@dataclass(frozen=True)
class Block:
    """A run of neighbouring operations within one module."""

    name: str
    path: str
    start: int
    count: int


def page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ptekit.report", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": size_text, "db": _decibels, "height": _height, "levels": _levels}
    layers = report.detail.layers if report.detail else ()
    methods = [(name, list(own)) for name, own in groupby(layers, lambda layer: layer.method)]
    return environment.get_template("page.html").render(report=report, rows=list(report_rows(report)), methods=methods)


def _decibels(value: float | None) -> str:
    return "" if value is None else "exact" if value == math.inf else f"{value:.1f} dB"


def _height(sqnr_db: float) -> float:
    """In percent. The larger the error, the taller its bar."""
    return round(100 * (1 - min(max(sqnr_db, 0), _BEST_DB) / _BEST_DB), 1)


def _levels(layers: Sequence[Layer]) -> list[list[Block]]:
    paths = [layer.module.split(".") if layer.module else [] for layer in layers]
    return [list(_blocks(paths, depth)) for depth in range(min(max(map(len, paths)), _DEPTHS))]


def _blocks(paths: Sequence[list[str]], depth: int) -> Iterator[Block]:
    start = 0
    for path, run in groupby(paths, lambda own: own[: depth + 1]):
        count = len(list(run))
        if len(path) > depth:
            yield Block(path[-1], ".".join(path), start, count)
        start += count
