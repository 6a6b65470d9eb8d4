"""Check a file that already exists."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptekit.data import DataSource, require_readable
from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike, as_path, read_bytes
from ptekit.isolation import undisturbed_process
from ptekit.precision import Precision
from ptekit.program import GOLDEN_SUFFIX, companion_path
from ptekit.progress import Progress
from ptekit.report import CheckReport
from ptekit.runtime.loaded import load
from ptekit.verify import device
from ptekit.verify.gates import Criteria, require_pass
from ptekit.verify.golden import Golden, read_golden
from ptekit.verify.replay import check_golden
from ptekit.warm_up import start_runtime

if TYPE_CHECKING:
    from ptekit.models import ModelSource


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
    max_drop: float | None = None,
    min_sqnr: float | None = None,
    outputs: PathLike | None = None,
    method: str | None = None,
    verbose: bool = False,
    progress: Progress | None = None,
) -> CheckReport:
    """Check a .pte against the golden cases beside it, or against `model`. Raises `CheckError` if it fails.

    `precision` chooses the gate for a file that does not state its own. `outputs` is a folder of what a device gave for
    the files of `write_inputs`, and is judged in place of a run here.
    """
    file = as_path(file)
    progress, criteria = progress or Progress(), Criteria(max_drop, min_sqnr, check_samples)
    if model is None and (data is not None or weights is not None):
        raise UsageError("--data and --weights need the float model to compare with. Pass --model as well.")
    if outputs is not None:
        if any(own is not None for own in (model, precision, max_drop, check_samples)):
            raise UsageError("--outputs are judged against the golden cases. Of the gates, only --min-sqnr applies.")
        report = device.judge_outputs(*_with_golden(file), method, Path(outputs).expanduser(), min_sqnr)
        require_pass(report, f"the outputs in {outputs} fail the check of {file}.")
        return report
    if method is not None:
        raise UsageError("--method goes with --write-inputs or --outputs. A check here covers all methods.")
    require_readable(data, names_columns=bool(text_columns or label_column))
    start_runtime(verbose=verbose)
    with undisturbed_process(verbose=verbose):
        with progress.stage("Load"):
            program = load(file)
            if model is not None:
                from ptekit.verify import later  # Golden cases need none of the tracer, which takes seconds to import.

                subjects = later.subjects_of(program, model, args, kwargs, weights, precision)
        with progress.stage("Check"):
            if model is None:
                report = check_golden(program, _golden(file, program.binary.pte), min_sqnr)
            else:
                report = later.check_against_model(subjects, data, text_columns, label_column, criteria, progress)
            require_pass(report, f"{file} failed its check.")
    return report


def write_inputs(file: PathLike, folder: PathLike, *, method: str | None = None) -> list[Path]:
    """Write the golden inputs as the raw files that ExecuTorch's runners read, and give their paths."""
    return device.write_inputs(*_with_golden(file), method, Path(folder).expanduser())


def _with_golden(file: PathLike) -> tuple[bytes, Golden]:
    return (pte := read_bytes(file)), _golden(file, pte)


def _golden(file: PathLike, pte: bytes) -> Golden:
    path = companion_path(Path(file).expanduser(), GOLDEN_SUFFIX)
    if not path.exists():
        raise PtekitError(f"there are no golden cases at {path}. Copy them there, or pass --model.")
    return read_golden(read_bytes(path), pte, str(path))
