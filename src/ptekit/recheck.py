"""Check a file that already exists."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptekit.capture import Captured, capture
from ptekit.data import DataSource, open_data, require_readable
from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike
from ptekit.isolation import undisturbed_process
from ptekit.models import ModelSource, load_model, with_inputs
from ptekit.models.model import Model
from ptekit.models.shapes import with_shapes
from ptekit.precision import Precision
from ptekit.program import GOLDEN_SUFFIX, companion_path
from ptekit.progress import Progress
from ptekit.report import CheckReport
from ptekit.runtime.loaded import LoadedProgram, load
from ptekit.tensors import tensors_in
from ptekit.verify import require_pass, verify
from ptekit.verify.gates import Criteria
from ptekit.verify.golden import check_golden
from ptekit.verify.observe import Subject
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
                captured = _capture_like(program, with_inputs(load_model(model, weights=weights), args, kwargs, None))
        with progress.stage("Check"):
            if model is None:
                report = check_golden(program, _golden_path(Path(file).expanduser()), min_sqnr)
            else:
                own = program.metadata.plan.precision if program.metadata else program.target.precisions()[0]
                gate = Precision.parse(precision or captured.precision or own)
                subject = Subject(program.pte, program.target, gate, captured, None, program.integer_io)
                dataset = None if data is None else open_data(data, captured, check_samples, text_columns, label_column)
                report = verify(subject, dataset, criteria, progress).report
            require_pass(report, f"{file} failed its check.")
    return report


def _golden_path(file: Path) -> Path:
    path = companion_path(file, GOLDEN_SUFFIX)
    if not path.exists():
        raise PtekitError(f"there are no golden cases at {path}. Copy them there, or pass --model.")
    return path


def _capture_like(program: LoadedProgram, model: Model) -> Captured:
    """Capture the model with the shapes that the file takes."""
    own = tensors_in((model.args, model.kwargs))
    if own and len(own) != len(program.inputs):
        raise PtekitError(f"{model.name} takes {len(own)} tensors, and the file {len(program.inputs)}. Check --model.")
    return capture(with_shapes(model, [spec.model_copy(update={"name": ""}) for spec in program.inputs]))
