"""Check a file that was exported earlier against a model and data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptekit.capture import Captured, capture_all
from ptekit.data import DataSource, open_all
from ptekit.errors import PtekitError
from ptekit.files import PathLike
from ptekit.models import ModelSource, load_methods
from ptekit.models.model import Model
from ptekit.models.shapes import with_shapes
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.quantize.corpus import Corpus
from ptekit.report import CheckReport
from ptekit.runtime.loaded import LoadedProgram
from ptekit.runtime.method import LoadedMethod
from ptekit.tensors import tensors_in
from ptekit.verify.gates import Criteria
from ptekit.verify.subject import Subject
from ptekit.verify.verdict import verify
from ptekit.verify.writing import WritingCheck


def subjects_of(
    program: LoadedProgram,
    model: ModelSource,
    args: Any,
    kwargs: dict[str, Any] | None,
    weights: PathLike | None,
    precision: str | Precision | None,
) -> list[Subject]:
    captured = capture_all(_sources_like(program, model, args, kwargs, weights))
    return [_subject(program.method(name), own, precision) for name, own in captured.items()]


def check_against_model(
    subjects: Sequence[Subject],
    data: DataSource | None,
    text_columns: Sequence[str],
    label_column: str | None,
    criteria: Criteria,
    progress: Progress,
) -> CheckReport:
    captured = {subject.method: subject.captured for subject in subjects}
    datasets = open_all(data, captured, criteria.samples, text_columns, label_column)
    if corpus := Corpus.of(captured, datasets):
        return WritingCheck(corpus, criteria, subjects[0].target, progress)(subjects).report
    return verify(subjects, datasets, criteria, progress).report


def _sources_like(
    program: LoadedProgram, model: ModelSource, args: Any, kwargs: dict[str, Any] | None, weights: PathLike | None
) -> dict[str, Model]:
    context, dynamic = map(program.constant_number, ("get_max_context_len", "enable_dynamic_shape"))
    if context and args is None and kwargs is None:
        return load_methods(model, weights=weights, dynamic=bool(dynamic), generates=True, context=context)
    sources = load_methods(model, args, kwargs, weights=weights)
    return {name: _shaped_like(program.method(name), source) for name, source in sources.items()}


def _subject(method: LoadedMethod, captured: Captured, precision: str | Precision | None) -> Subject:
    own = method.metadata.plan.precision if method.metadata else method.target.most_exact
    gate = Precision.parse(precision or captured.precision or own)
    return Subject(method.binary, method.name, method.target, gate, captured, None, method.integer_io)


def _shaped_like(program: LoadedMethod, model: Model) -> Model:
    own = tensors_in((model.args, model.kwargs))
    if own and len(own) != len(program.inputs):
        raise PtekitError(f"{model.name} takes {len(own)} tensors, and the file {len(program.inputs)}. Check --model.")
    return with_shapes(model, [spec.model_copy(update={"name": ""}) for spec in program.inputs])
