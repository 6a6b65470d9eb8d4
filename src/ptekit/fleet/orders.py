"""Read a build file into one order for each model, target and precision."""

from __future__ import annotations

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from ptekit.errors import PtekitError, UsageError, did_you_mean, explained
from ptekit.files import named_files, read_bytes
from ptekit.limits import SETTINGS_BYTES
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.preflight import means_auto, source_of
from ptekit.program import file_stem
from ptekit.schema import Schema
from ptekit.targets import DEFAULT_TARGET, find_target
from ptekit.targets.base import Target

Texts = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]
_PATHS = ("data", "weights", "plan")
_SPEC = "spec_"
# As the command line spells them.
_OTHER_SPELLINGS = {
    name: f"{name}s" for name in ("model", "target", "precision", "shape", "text_column", "compile_spec")
}


class Options(Schema):
    """The arguments of `ptekit.export` that a file can hold."""

    data: str | None = None
    text_columns: Texts = ()
    label_column: str | None = None
    shapes: Texts = ()
    context: int | None = None
    weights: str | None = None
    plan: str | None = None
    compile_specs: dict[str, str] = Field(default_factory=dict)
    keep_on_cpu: Texts = ()
    quantized_io: bool = False
    bundle: bool = False
    etrecord: bool = False
    inline_delegates: bool = False
    dump_delegates: bool = False
    sdk_python: str | None = None
    dry_run: bool = False
    check: bool = True
    check_samples: int | None = None
    max_drop: float | None = None
    min_sqnr: float | None = None
    bare: bool = False
    cache: bool = True


class _Table(Options):
    models: Texts = Field(min_length=1)
    targets: Texts = ()
    precisions: Texts = ()
    name: str | None = Field(default=None, pattern=r"^[\w+-][\w.+-]*$")
    report: bool = False
    save_plan: bool = False
    time_limit: float = Field(default=4 * 3600, gt=0, lt=1e9)


class _File(Schema):
    output: str = "out"
    export: list[dict[str, Any]] = Field(min_length=1)


class Order(Schema):
    stem: str
    """What its files' names start with."""
    model: str
    target: str | None
    precision: str | None
    options: Options
    report: bool
    save_plan: bool
    time_limit: float

    def find_target(self) -> Target:
        """A plan that cannot be read fails its own export, later."""
        with suppress(PtekitError):
            if self.options.plan and not self.target:
                return find_target(Plan.load(self.options.plan).target)
        return find_target(self.target or DEFAULT_TARGET)

    def inputs(self) -> dict[str, Path]:
        """Give the files and folders that it reads, by the option that names them."""
        named = {"model": _model_parts(self.model)[0], **{key: getattr(self.options, key) for key in _PATHS}}
        named |= {_SPEC + key: x for key, x in self.options.compile_specs.items() if named_files([x])}
        return {key: Path(text) for key, text in named.items() if text and os.path.isabs(text)}

    def with_inputs(self, paths: dict[str, Path]) -> Order:
        specs = {key: str(paths.get(_SPEC + key, x)) for key, x in self.options.compile_specs.items()}
        moved = {key: str(paths[key]) for key in _PATHS if key in paths}
        options = self.options.model_copy(update={**moved, "compile_specs": specs})
        model = f"{paths['model']}{_model_parts(self.model)[1]}" if "model" in paths else self.model
        return self.model_copy(update={"model": model, "options": options})


def read_orders(path: Path) -> tuple[Path, list[Order]]:
    """Also give the folder for the results."""
    with explained(f"{path} is not valid TOML"):
        text = read_bytes(path, SETTINGS_BYTES).decode("utf-8-sig")
        content = tomllib.loads(text)
    file, folder = _validated(_File, content, path, text, 0), path.absolute().parent
    tables = (_validated(_Table, own, path, text, number) for number, own in enumerate(file.export, 1))
    orders = [
        order
        for number, table in enumerate(tables, 1)
        for order in _orders(table, folder, f"{path}, [[export]] {number}")
    ]
    for stem, count in Counter(order.stem.casefold() for order in orders).items():
        if count > 1:
            raise UsageError(f"{count} exports of {path} would write {stem}.pte. Give each [[export]] its own name.")
    return folder / Path(file.output).expanduser(), orders


def _validated(kind: Any, content: dict[str, Any], path: Path, text: str, table: int) -> Any:
    """`table` counts the [[export]] tables from 1, and is 0 for the top level."""
    spellings = {_plain(key): key for key in content}
    if len(spellings) < len(content):
        raise UsageError(f"{_place(path, text, table, '')} has two spellings of one key. Keep one.")
    try:
        return kind.model_validate({name: content[key] for name, key in spellings.items()})
    except ValidationError as error:
        fault = min(error.errors(), key=lambda own: own["type"] != "extra_forbidden")
        key = spellings.get(name := str(fault["loc"][0]), name)
        problem = f"{key}: {fault['msg']}."
        if name == "export":
            problem = "each export is a table under [[export]], with two pairs of brackets, and there must be one."
        if fault["type"] == "extra_forbidden":
            is_misplaced = not table and name in _Table.model_fields
            hint = "Put it into an [[export]] table." if is_misplaced else did_you_mean(name, kind.model_fields)
            hint = "Put it at the top, above the first [[export]]." if table and name == "output" else hint
            problem = f"unknown key {key!r}. {hint}"
        raise UsageError(f"{_place(path, text, table, key)}: {problem}") from None


def _plain(key: str) -> str:
    name = key.lower().replace("-", "_")
    return _OTHER_SPELLINGS.get(name, name)


def _place(path: Path, text: str, table: int, key: str) -> str:
    """tomllib keeps no lines, so the key is looked for again."""
    seen = 0
    for number, line in enumerate(text.splitlines(), 1):
        seen += bool(re.match(r"\s*\[\[\s*export\s*\]\]", line, re.IGNORECASE))
        if key and seen == table and re.match(rf"""\s*["']?{re.escape(key)}["']?\s*=""", line):
            return f"{path}, line {number}"
    return f"{path}, [[export]] {table}" if table else str(path)


def _orders(table: _Table, folder: Path, place: str) -> Iterator[Order]:
    own = {key: getattr(table, key) for key in Options.model_fields}
    own |= {key: _absolute(own[key], folder) for key in _PATHS if own[key] not in (None, "random")}
    specs = {key: _absolute(x, folder) for key, x in table.compile_specs.items()}
    own["compile_specs"] = table.compile_specs | {key: x for key, x in specs.items() if named_files([x])}
    if table.sdk_python and os.sep in table.sdk_python:
        own["sdk_python"] = _absolute(table.sdk_python, folder)
    try:
        targets: list[str | None] = [str(find_target(x)) for x in table.targets]
        precisions: list[str | None] = ["auto" if means_auto(x) else str(Precision.parse(x)) for x in table.precisions]
    except PtekitError as error:
        raise UsageError(f"{place}: {error}") from None
    for model, target, precision in product(table.models, targets or [None], precisions or [None]):
        file, function = _model_parts(model)
        is_path = source_of(model) in ("factory", "exported") or os.path.exists(_absolute(file, folder))
        model = _absolute(file, folder) + function if is_path else model
        yield Order(
            stem=".".join(
                filter(None, (table.name or file_stem(model), target and target.replace(":", "-"), precision))
            ),
            model=model,
            target=target,
            precision=precision,
            options=Options(**own),
            report=table.report,
            save_plan=table.save_plan,
            time_limit=table.time_limit,
        )


def _model_parts(model: str) -> tuple[str, str]:
    """Split a factory's file from its colon and function."""
    file, colon, function = model.rpartition(":")
    return (file, colon + function) if ".py:" in model else (model, "")


def _absolute(text: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(text))
