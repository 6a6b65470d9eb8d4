"""The export, from model to checked program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ptekit.capture import Captured, capture
from ptekit.capture.names import fingerprint
from ptekit.data import DataSource, open_data, require_readable
from ptekit.errors import PtekitError
from ptekit.files import PathLike
from ptekit.isolation import undisturbed_process
from ptekit.lowering import lower
from ptekit.metadata import constant_methods
from ptekit.models import ModelSource, load_model, with_inputs
from ptekit.models.shapes import parse_shapes, with_shapes
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.preflight import settle
from ptekit.program import GOLDEN_SUFFIX, Program
from ptekit.progress import Progress
from ptekit.quantize import calibration_inputs, quantize
from ptekit.report import CheckReport, Evidence, Report
from ptekit.rewrites import rewrite
from ptekit.targets.base import LowerOptions, Target
from ptekit.verify import Verdict, require_pass, verify
from ptekit.verify.gates import Criteria
from ptekit.verify.observe import Subject
from ptekit.warm_up import start_compiler

if TYPE_CHECKING:
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from torchao.quantization.pt2e.quantizer import Quantizer


def export(
    model: ModelSource,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    target: str | Target | None = None,
    precision: str | Precision | None = None,
    data: DataSource | None = None,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    shapes: str | Sequence[str] = (),
    weights: PathLike | None = None,
    plan: Plan | PathLike | None = None,
    quantizer: Quantizer | None = None,
    compile_specs: Sequence[CompileSpec] = (),
    check: bool = True,
    check_samples: int | None = None,
    max_drop: float = 1.0,
    min_sqnr: float | None = None,
    bare: bool = False,
    verbose: bool = False,
    progress: Progress | None = None,
) -> Program:
    """Capture, quantize, lower and check `model`. Nothing is written until `Program.save`.

    `target` is `xnnpack` and `precision` the target's most exact, unless `plan` says otherwise. docs/reference.md
    describes every argument. Raises `PtekitError` if the model cannot be exported, or `CheckError` if the program is
    wrong or loses more accuracy than allowed.
    """
    progress = progress or Progress()
    criteria, input_shapes = Criteria(max_drop, min_sqnr, check_samples), parse_shapes(shapes)
    target, precision, plan = settle(target, precision, plan, has_data=data is not None, has_quantizer=bool(quantizer))
    require_readable(data)
    start_compiler(target, verbose=verbose)
    with undisturbed_process(verbose=verbose):
        with progress.stage("Load"):
            source = load_model(model, weights=weights, dynamic=target.has_dynamic_shapes)
            source = with_shapes(with_inputs(source, args, kwargs, dynamic_shapes), input_shapes)
        with progress.stage("Capture"):
            captured = capture(source)
            plan = _plan_for(captured, target, precision, plan)
            dataset = None if data is None else open_data(data, captured, check_samples, text_columns, label_column)
        with progress.stage("Rewrite"):
            graph = rewrite(captured.graph, plan.rewrites)
        if precision.is_quantized:
            with progress.stage("Quantize"):
                calibration = calibration_inputs(graph, dataset if precision.needs_calibration or quantizer else None)
                graph = quantize(graph, target, plan, progress.count(calibration, "sample"), quantizer)
        with progress.stage("Lower"):
            extras = {} if bare else constant_methods(captured, plan)
            lowered = lower(graph, target, LowerOptions(precision, extras, tuple(compile_specs)))
        verdict = Verdict(CheckReport(evidence=Evidence.NOT_RUN))
        if check:
            with progress.stage("Check"):
                verdict = verify(Subject(lowered.pte, target, precision, captured, graph), dataset, criteria, progress)
                require_pass(verdict.report, f"{source.name} failed its check on {target}. No file was written.")
    report = Report(
        model=source.name,
        target=str(target),
        precision=precision,
        size_bytes=len(lowered.pte),
        inputs=tuple(map(str, captured.signature.inputs)),
        delegation=lowered.delegation,
        check=verdict.report,
        plan=plan,
        notes=(*captured.notes, *_size_notes(captured, precision, len(lowered.pte) - sum(map(len, extras.values())))),
        seconds=dict(progress.seconds),
    )
    return Program(lowered.pte, report, {GOLDEN_SUFFIX: verdict.golden} if check else {})


def _plan_for(captured: Captured, target: Target, precision: Precision, given: Plan | None) -> Plan:
    dynamic = [str(spec) for spec in captured.signature.inputs if spec.axes]
    if dynamic and not target.has_dynamic_shapes:
        raise PtekitError(f"{target} needs fixed shapes, but {dynamic[0]} is dynamic. Export a file for each size.")
    own = fingerprint(captured.graph.module.graph)
    if given is not None and given.fingerprint != own:
        raise PtekitError("the plan was made for another graph: the model or its shapes changed. Export without it.")
    return given or Plan(
        target=str(target), precision=precision, fingerprint=own, rewrites=tuple(target.rewrites(precision))
    )


def _size_notes(captured: Captured, precision: Precision, size: int) -> list[str]:
    weights = sum(x.nbytes for x in captured.graph.module.state_dict().values())
    if precision is not Precision.FP32 and size > 0.8 * weights > 100_000:
        return [f"The file is hardly smaller than the weights: {precision} did not reach the large ones."]
    return []
