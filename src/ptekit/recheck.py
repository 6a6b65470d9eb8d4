"""Check a file that already exists."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptekit.capture import Captured, capture
from ptekit.data import DataSource, data_by_method, open_data, require_readable
from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike
from ptekit.isolation import undisturbed_process
from ptekit.models import ModelSource, load_methods
from ptekit.models.model import Model
from ptekit.models.shapes import with_shapes
from ptekit.precision import Precision
from ptekit.program import GOLDEN_SUFFIX, companion_path
from ptekit.progress import Progress
from ptekit.report import CheckReport
from ptekit.runtime.loaded import load
from ptekit.runtime.method import LoadedMethod
from ptekit.tensors import tensors_in
from ptekit.verify import require_pass, verify
from ptekit.verify.gates import Criteria
from ptekit.verify.golden import check_golden
from ptekit.verify.subject import Subject
from ptekit.warm_up import start_runtime


def check(
    file: PathLike,
    model: ModelSource | None = None,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    data: DataSource | None = None,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    weights: PathLike | None = None,
    precision: str | Precision | None = None,
    check_samples: int | None = None,
    max_drop: float = 1.0,
    min_sqnr: float | None = None,
    verbose: bool = False,
    progress: Progress | None = None,
) -> CheckReport:
    """Check a .pte against the golden cases beside it, or against `model`. Raises `CheckError` if it fails.

    `precision` chooses the gate for a file that does not state its own.
    """
    progress, criteria = progress or Progress(), Criteria(max_drop, min_sqnr, check_samples)
    if model is None and (data is not None or weights is not None):
        raise UsageError("--data and --weights need the float model to compare with. Pass --model as well.")
    require_readable(data)
    start_runtime(verbose=verbose)
    with undisturbed_process(verbose=verbose):
        with progress.stage("Load"):
            program = load(file)
            if model is not None:
                sources = load_methods(model, args, kwargs, weights=weights)
                subjects = [_subject(program.method(name), source, precision) for name, source in sources.items()]
        with progress.stage("Check"):
            if model is None:
                report = check_golden(program, _golden_path(Path(file).expanduser()), min_sqnr)
            else:
                datasets = {
                    subject.method: open_data(own, subject.captured, check_samples, text_columns, label_column)
                    for subject, own in zip(subjects, data_by_method(data, sources).values(), strict=True)
                    if own is not None
                }
                report = verify(subjects, datasets, criteria, progress).report
            require_pass(report, f"{file} failed its check.")
    return report


def _golden_path(file: Path) -> Path:
    path = companion_path(file, GOLDEN_SUFFIX)
    if not path.exists():
        raise PtekitError(f"there are no golden cases at {path}. Copy them there, or pass --model.")
    return path


def _subject(method: LoadedMethod, model: Model, precision: str | Precision | None) -> Subject:
    captured = _capture_like(method, model)
    own = method.metadata.plan.precision if method.metadata else method.target.precisions()[0]
    gate = Precision.parse(precision or captured.precision or own)
    return Subject(method.binary, method.name, method.target, gate, captured, None, method.integer_io)


def _capture_like(program: LoadedMethod, model: Model) -> Captured:
    """Capture the model with the shapes that the file takes."""
    own = tensors_in((model.args, model.kwargs))
    if own and len(own) != len(program.inputs):
        raise PtekitError(f"{model.name} takes {len(own)} tensors, and the file {len(program.inputs)}. Check --model.")
    return capture(with_shapes(model, [spec.model_copy(update={"name": ""}) for spec in program.inputs]))
