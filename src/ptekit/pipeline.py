"""The export, from model to checked program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ptekit.cache import Cache
from ptekit.cache.key import export_key
from ptekit.capture import Captured, capture_all
from ptekit.data import DataSource, open_all, require_readable
from ptekit.errors import UsageError
from ptekit.files import PathLike, named_files, read_bytes
from ptekit.formats.bundle import BUNDLE_SUFFIX
from ptekit.isolation import undisturbed_process
from ptekit.job import Job
from ptekit.language.spec import LEAST_CONTEXT
from ptekit.models import ModelSource, load_methods
from ptekit.models.model import Model
from ptekit.models.shapes import parse_shapes
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.preflight import means_auto, require_data_early, settle
from ptekit.program import GOLDEN_SUFFIX, Program
from ptekit.progress import Progress
from ptekit.quantize.training import QatModel
from ptekit.reuse import reused
from ptekit.targets.base import Target
from ptekit.verify import device
from ptekit.verify.gates import Criteria
from ptekit.verify.golden import read_golden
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
    context: int | None = None,
    weights: PathLike | None = None,
    plan: Plan | PathLike | None = None,
    quantizer: Quantizer | None = None,
    compile_specs: Sequence[CompileSpec] | Mapping[str, str | bytes] = (),
    keep_on_cpu: str | Sequence[str] = (),
    quantized_io: bool = False,
    bundle: bool = False,
    etrecord: bool = False,
    inline_delegates: bool = False,
    dump_delegates: bool = False,
    sdk_python: PathLike | None = None,
    dry_run: bool = False,
    check: bool = True,
    check_samples: int | None = None,
    max_drop: float | None = None,
    min_sqnr: float | None = None,
    bare: bool = False,
    detail: bool = False,
    cache: bool = True,
    verbose: bool = False,
    progress: Progress | None = None,
) -> Program:
    """Capture, quantize, lower and check `model`. Only the cache is written until `Program.save`.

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
    if bundle and (dry_run or not check):
        raise UsageError("a bundle holds the program and its check's cases. Leave out --no-check and --dry-run.")
    if context is not None and context < LEAST_CONTEXT:
        raise UsageError(f"--context is {context}. Give at least {LEAST_CONTEXT} tokens.")
    target, named, replayed = settle(target, precision, plan, sdk_python=sdk_python, dry_run=dry_run)
    if quantized_io and not target.has_integer_io:
        raise UsageError(f"{target} takes and returns floats. Leave out --quantized-io.")
    require_data_early(model, target, named, has_data=data is not None)
    require_readable(data, names_columns=bool(text_columns or label_column))
    job = Job(
        target=target,
        precision=named,
        is_auto=is_auto,
        replayed=replayed,
        criteria=criteria,
        # The cache goes by how these print, so having none must have one spelling.
        compile_specs=dict(compile_specs) if isinstance(compile_specs, Mapping) else tuple(compile_specs) or {},
        keep_on_cpu=(keep_on_cpu,) if isinstance(keep_on_cpu, str) else tuple(keep_on_cpu),
        quantized_io=quantized_io,
        etrecord=etrecord,
        inline_delegates=inline_delegates,
        dump_delegates=dump_delegates,
        dry_run=dry_run,
        check=check,
        bare=bare,
        detail=detail,
    )
    store = Cache.of_the_user() if cache and quantizer is None and not dry_run else None
    start_compiler(target, verbose=verbose)
    with undisturbed_process(verbose=verbose):
        with progress.stage("Load"):
            model = model.converted() if isinstance(model, QatModel) else model
            request: dict[str, Any] = {
                "dynamic": target.has_dynamic_shapes,
                "generates": not quantizer and (named or target.most_exact) in target.generates_in,
                "context": context or (replayed.context if replayed else None),
            }
            load = partial(load_methods, model, args, kwargs, dynamic_shapes, input_shapes, weights=weights, **request)
            sources = reused(("sources", *request.values()), load)
        with progress.stage("Capture"):
            captured = reused(("capture", id(sources), target.has_loops), partial(_capture, sources, target))
            job.first_plan(captured, quantizer, named)  # A stale plan is refused before the data is read.
            read = partial(open_all, data, captured, check_samples, text_columns, label_column)
            datasets = reused(("data", id(captured)), read)
        with progress.stage("Cache") if store else nullcontext():
            named_in_specs = named_files(compile_specs.values() if isinstance(compile_specs, Mapping) else ())
            key = store and export_key(captured, datasets, target, (job, list(map(read_bytes, named_in_specs))))
            known = store.program(key, captured) if store and key else None
        program = known or job.run(captured, datasets, quantizer, progress)
        if store and key and not known:
            store.store(key, program)
        if bundle:
            golden = read_golden(program.companions[GOLDEN_SUFFIX], program.buffer, "the export")
            program.companions[BUNDLE_SUFFIX] = device.bundle(program.buffer, golden)
    return replace(
        program, report=program.report.model_copy(update={"cached": bool(known), "seconds": dict(progress.seconds)})
    )


def _capture(sources: Mapping[str, Model], target: Target) -> dict[str, Captured]:
    captured = capture_all(sources, has_loops=target.has_loops)
    for method in captured.values():
        require_one_path(method)
    return captured
