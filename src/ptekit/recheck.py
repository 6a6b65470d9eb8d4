"""Check a file that already exists."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptekit.capture import Captured, capture_all
from ptekit.data import DataSource, open_all, require_readable
from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike, as_path, read_bytes
from ptekit.isolation import undisturbed_process
from ptekit.models import ModelSource, load_methods
from ptekit.models.model import Model
from ptekit.models.shapes import with_shapes
from ptekit.precision import Precision
from ptekit.program import GOLDEN_SUFFIX, companion_path
from ptekit.progress import Progress
from ptekit.quantize.corpus import Corpus
from ptekit.report import CheckReport
from ptekit.runtime.loaded import LoadedProgram, load
from ptekit.runtime.method import LoadedMethod
from ptekit.tensors import tensors_in
from ptekit.verify import device, require_pass, verify
from ptekit.verify.gates import Criteria
from ptekit.verify.golden import Golden, check_golden, read_golden
from ptekit.verify.subject import Subject
from ptekit.verify.writing import WritingCheck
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
                captured = capture_all(_sources_like(program, model, args, kwargs, weights))
                subjects = [_subject(program.method(name), own, precision) for name, own in captured.items()]
        with progress.stage("Check"):
            if model is None:
                report = check_golden(program, _golden(file, program.binary.pte), min_sqnr)
            else:
                datasets = open_all(data, captured, check_samples, text_columns, label_column)
                if corpus := Corpus.of(captured, datasets):
                    report = WritingCheck(corpus, criteria, subjects[0].target, progress)(subjects).report
                else:
                    report = verify(subjects, datasets, criteria, progress).report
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
