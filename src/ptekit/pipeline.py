"""The export, from model to checked program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ptekit.capture import capture
from ptekit.data import DataSource, open_data, require_readable
from ptekit.evidence import Evidence
from ptekit.files import PathLike
from ptekit.isolation import undisturbed_process
from ptekit.making import Maker
from ptekit.models import ModelSource, load_model, with_inputs
from ptekit.models.shapes import parse_shapes, with_shapes
from ptekit.plan import Plan
from ptekit.planning import plan_for, require_meaningful
from ptekit.precision import Precision
from ptekit.preflight import require_data, require_data_early, settle
from ptekit.program import GOLDEN_SUFFIX, Program
from ptekit.progress import Progress
from ptekit.quantize.training import QatModel
from ptekit.report import CheckReport, Report
from ptekit.report.notes import export_notes
from ptekit.rewrites import rewrite
from ptekit.selection import Operations
from ptekit.targets.base import Target
from ptekit.targets.flow import LowerOptions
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
    compile_specs: Sequence[CompileSpec] | Mapping[str, str | bytes] = (),
    keep_on_cpu: str | Sequence[str] = (),
    quantized_io: bool = False,
    etrecord: bool = False,
    inline_delegates: bool = False,
    dump_delegates: bool = False,
    sdk_python: PathLike | None = None,
    dry_run: bool = False,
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
    wrong or loses more accuracy than allowed. A dry run reports a failed check instead.
    """
    progress = progress or Progress()
    criteria, input_shapes = Criteria(max_drop, min_sqnr, check_samples), parse_shapes(shapes)
    if isinstance(model, QatModel):
        target = target or model.target
    target, precision, plan = settle(target, precision, plan, sdk_python=sdk_python, dry_run=dry_run)
    require_data_early(model, target, precision, has_data=data is not None)
    require_readable(data)
    start_compiler(target, verbose=verbose)
    with undisturbed_process(verbose=verbose):
        with progress.stage("Load"):
            model = model.converted() if isinstance(model, QatModel) else model
            source = load_model(model, weights=weights, dynamic=target.has_dynamic_shapes)
            source = with_shapes(with_inputs(source, args, kwargs, dynamic_shapes), input_shapes)
        with progress.stage("Capture"):
            captured = capture(source)
            plan = plan_for(captured, target, precision, plan)
            require_meaningful(plan, captured, has_quantizer=bool(quantizer), quantized_io=quantized_io)
            require_data(target, plan.precision, has_data=data is not None or bool(captured.precision))
            dataset = None if data is None else open_data(data, captured, check_samples, text_columns, label_column)
        with progress.stage("Rewrite"):
            graph = rewrite(captured.graph, plan.rewrites)
            operations = Operations(graph.module.graph)
            plan = plan.keeping_on_cpu(operations.matching(keep_on_cpu, captured.graph.module.graph), "requested")
        options = LowerOptions(
            plan.precision,
            compile_specs=compile_specs,
            etrecord=etrecord and not dry_run,
            inline_delegates=inline_delegates,
            dump_delegates=dump_delegates,
        )
        maker = Maker(captured, graph, operations, target, options, dataset, quantizer, quantized_io, bare, progress)
        made = maker.make(plan)
        verdict = Verdict(CheckReport(evidence=Evidence.NOT_RUN))
        if check:
            with progress.stage("Check"):
                subject = Subject(
                    made.lowered.pte, target, plan.precision, captured, made.graph, made.options.integer_io
                )
                verdict = verify(subject, dataset, criteria, progress)
                if not dry_run:
                    require_pass(verdict.report, f"{source.name} failed its check on {target}. No file was written.")
    report = Report(
        model=source.name,
        target=str(target),
        precision=plan.precision,
        dry_run=dry_run,
        size_bytes=None if dry_run and target.missing_sdk() else len(made.lowered.pte),
        inputs=tuple(map(str, captured.signature.inputs)),
        quantized_io=made.options.integer_io if quantized_io else None,
        delegation=made.lowered.delegation,
        check=verdict.report,
        plan=made.plan,
        notes=tuple(export_notes(captured, target, made)),
        seconds=dict(progress.seconds),
    )
    if dry_run:
        return Program(None, report, made.lowered.companions)
    return Program(
        made.lowered.pte, report, made.lowered.companions | ({GOLDEN_SUFFIX: verdict.golden} if check else {})
    )
