"""The export, from model to checked program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ptekit.binary import FORWARD, WEIGHTS_SUFFIX
from ptekit.capture import capture
from ptekit.choosing import candidates, first_that_passes
from ptekit.data import DataSource, data_by_method, open_data, require_readable
from ptekit.errors import UsageError
from ptekit.evidence import Evidence
from ptekit.files import PathLike
from ptekit.isolation import undisturbed_process
from ptekit.making import Made, Maker, Method
from ptekit.models import ModelSource, load_methods
from ptekit.models.shapes import parse_shapes
from ptekit.plan import Plan
from ptekit.planning import plan_for, require_meaningful
from ptekit.precision import Precision
from ptekit.preflight import means_auto, require_data, require_data_early, settle
from ptekit.program import GOLDEN_SUFFIX, Program
from ptekit.progress import Progress
from ptekit.quantize.training import QatModel
from ptekit.repair import make_right
from ptekit.repair.accuracy import make_accurate
from ptekit.report import CheckReport, Report
from ptekit.report.notes import export_notes
from ptekit.rewrites import rewrite
from ptekit.selection import Operations
from ptekit.targets.base import Target
from ptekit.targets.flow import LowerOptions
from ptekit.verify import Verdict, require_pass, verify
from ptekit.verify.gates import Criteria
from ptekit.verify.golden import pack_golden
from ptekit.verify.paths import require_one_path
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
    if (is_auto := means_auto(precision)) and (not check or quantizer or quantized_io):
        raise UsageError("-p auto chooses by the check, with no quantizer or --quantized-io. Name a precision.")
    target, named, replayed = settle(target, precision, plan, sdk_python=sdk_python, dry_run=dry_run)
    require_data_early(model, target, named, has_data=data is not None)
    require_readable(data)
    start_compiler(target, verbose=verbose)
    with undisturbed_process(verbose=verbose):
        with progress.stage("Load"):
            model = model.converted() if isinstance(model, QatModel) else model
            sources = load_methods(
                model, args, kwargs, dynamic_shapes, input_shapes, weights=weights, dynamic=target.has_dynamic_shapes
            )
            title = next(iter(sources.values())).name
        with progress.stage("Capture"):
            captured = {name: capture(source, has_loops=target.has_loops) for name, source in sources.items()}
            for method in captured.values():
                require_one_path(method)
            datasets = {
                name: open_data(own, captured[name], check_samples, text_columns, label_column)
                for name, own in data_by_method(data, captured).items()
                if own is not None
            }

        def judge(maker: Maker, made: Made) -> Verdict:
            if not check:
                return Verdict(CheckReport(evidence=Evidence.NOT_RUN))
            with progress.stage("Check"):
                return verify([maker.subject(made, name) for name in captured], datasets, criteria, progress)

        def attempt(precision: Precision | None) -> tuple[Made, Verdict]:
            plan = plan_for(captured, target, precision, replayed)
            require_meaningful(plan, captured, has_quantizer=bool(quantizer), quantized_io=quantized_io)
            for name, method in captured.items():
                require_data(target, plan.precision, has_data=name in datasets or bool(method.precision))
            with progress.stage("Rewrite"):
                methods = {
                    name: Method(x, rewrite(x.graph, plan.rewrites), datasets.get(name)) for name, x in captured.items()
                }
                if plan.precision in (Precision.INT8, Precision.A8W4) and not quantizer:
                    methods = {name: method.equalized() for name, method in methods.items()}
                operations = Operations({name: method.rewritten for name, method in methods.items()})
                requested = operations.matching(keep_on_cpu, (x.graph for x in captured.values()))
                plan = plan.keeping_on_cpu(requested, "requested")
            options = LowerOptions(
                plan.precision,
                compile_specs=compile_specs,
                etrecord=etrecord and not dry_run,
                inline_delegates=inline_delegates,
                dump_delegates=dump_delegates,
            )
            maker = Maker(methods, operations, target, options, quantizer, quantized_io, bare, progress)
            if replayed:
                return make_right(maker, plan, partial(judge, maker))
            return make_accurate(maker, maker.sparing_unrepresentable(plan), criteria, partial(judge, maker))

        is_choice = is_auto and not replayed and not any(method.precision for method in captured.values())
        has_data = len(datasets) == len(captured) and not any(own.is_random for own in datasets.values())
        made, verdict = first_that_passes(
            candidates(target, captured, has_data=has_data) if is_choice else [named], attempt
        )
        binary, companions = made.lowered.binary, dict(made.lowered.companions)
        if check and not dry_run:
            require_pass(verdict.report, f"{title} failed its check on {target}. No file was written.")
            companions[GOLDEN_SUFFIX] = pack_golden(verdict.seen, criteria)
    report = Report(
        model=title,
        target=str(target),
        precision=made.plan.precision,
        dry_run=dry_run,
        size_bytes=None if dry_run and target.missing_sdk() else len(binary.pte),
        weights_bytes=None if binary.ptd is None else len(binary.ptd),
        inputs=tuple(
            str(spec) if list(captured) == [FORWARD] else f"{name}({spec})"
            for name, x in captured.items()
            for spec in x.signature.inputs
        ),
        quantized_io=made.options.integer_io if quantized_io else None,
        delegation=made.lowered.delegation,
        check=verdict.report,
        plan=made.plan,
        notes=tuple(dict.fromkeys(export_notes(captured.values(), target, made))),
        seconds=dict(progress.seconds),
    )
    if binary.ptd is not None and not dry_run:
        companions = {WEIGHTS_SUFFIX: binary.ptd, **companions}
    return Program(None if dry_run else binary.pte, report, companions)
