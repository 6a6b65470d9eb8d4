"""`ptekit export`. What it needs is imported when it runs, so that --help is instant."""

from pathlib import Path
from typing import Annotated

import typer

import ptekit
from ptekit.cli.options import (
    MODELS,
    CheckSamples,
    Data,
    Json,
    LabelColumn,
    MaxDrop,
    MinSqnr,
    TextColumn,
    Verbose,
    Weights,
)
from ptekit.errors import UsageError


def export_command(
    model: Annotated[str, typer.Argument(help=MODELS)],
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="See 'ptekit targets'.  [default: xnnpack]")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option("--precision", "-p", help="Such as fp32, int8, int8-dynamic or auto.  [default: the most exact]"),
    ] = None,
    output: Annotated[str, typer.Option("--output", "-o", help="A file or a folder.")] = ".",
    data: Data = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="An input's shape: 1x3x224x224, ids=1x1..256 or 1..8x16:int64. Repeatable.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(help="A language model's most tokens, prompt and answer.  [default: up to 2048]")
    ] = None,
    weights: Weights = None,
    max_drop: MaxDrop = None,
    min_sqnr: MinSqnr = None,
    check_samples: CheckSamples = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Write the file without running it.")] = False,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Neither reuse an earlier export nor keep this one.")
    ] = False,
    bare: Annotated[bool, typer.Option("--bare", help="Leave out preprocessing, labels and example inputs.")] = False,
    keep_on_cpu: Annotated[
        list[str] | None,
        typer.Option(
            help="Do not delegate these: an operator (aten::linear) or a module path (blocks.*.fc). Repeatable."
        ),
    ] = None,
    quantized_io: Annotated[bool, typer.Option("--quantized-io", help="Take and return integers, not floats.")] = False,
    compile_spec: Annotated[list[str] | None, typer.Option(help="KEY=VALUE for the delegate. Repeatable.")] = None,
    inline_delegates: Annotated[
        bool, typer.Option("--inline-delegates", help="Keep delegates' data inside the flatbuffer.")
    ] = False,
    dump_delegates: Annotated[
        bool, typer.Option("--dump-delegates", help="Write each delegate's compiled bytes beside the file.")
    ] = False,
    bundle: Annotated[bool, typer.Option("--bundle", help="Write a BundledProgram with golden cases too.")] = False,
    etrecord: Annotated[bool, typer.Option("--etrecord", help="Write an ETRecord beside the file.")] = False,
    sdk_python: Annotated[str | None, typer.Option(help="The interpreter that has the vendor's SDK.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Do all that can be done here, but write no .pte.")
    ] = False,
    report: Annotated[Path | None, typer.Option(help="Write the report as a page, such as report.html.")] = None,
    plan: Annotated[Path | None, typer.Option(help="Replay the decisions in this plan.")] = None,
    save_plan: Annotated[bool, typer.Option("--save-plan", help="Write the plan beside the file.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a model, check the program, and only then write it."""
    from ptekit.cli.output import Output
    from ptekit.files import output_path, require_writable, write_together
    from ptekit.preflight import require_data_early, settle
    from ptekit.report.terminal import report_rows
    from ptekit.warm_up import start_compiler

    with Output(as_json=as_json, verbose=verbose) as out:
        chosen, named, _ = settle(target, precision, plan, sdk_python=sdk_python, dry_run=dry_run)
        require_data_early(model, chosen, named, has_data=data is not None)
        if not dry_run or save_plan or dump_delegates:
            require_writable(output_path(output, "model"))
        if report:
            if report.suffix.lower() not in (".html", ".htm"):
                raise UsageError(f"--report writes a web page. Name a file that ends in .html, not {report}.")
            require_writable(report := report.expanduser())
        for spec in (spec for spec in compile_spec or () if "=" not in spec):
            raise UsageError(f"--compile-spec {spec} has no value. Write {spec}=VALUE.")
        start_compiler(chosen, verbose=verbose)
        out.show("Starting")
        program = ptekit.export(
            model,
            target=target,
            precision=precision,
            data=data,
            text_columns=text_column or (),
            label_column=label_column,
            shapes=shape or (),
            context=context,
            weights=weights,
            plan=plan,
            compile_specs={key: value for key, _, value in (spec.partition("=") for spec in compile_spec or ())},
            keep_on_cpu=keep_on_cpu or (),
            quantized_io=quantized_io,
            bundle=bundle,
            etrecord=etrecord,
            inline_delegates=inline_delegates,
            dump_delegates=dump_delegates,
            sdk_python=sdk_python,
            dry_run=dry_run,
            check=not no_check,
            check_samples=check_samples,
            max_drop=max_drop,
            min_sqnr=min_sqnr,
            bare=bare,
            detail=report is not None,
            cache=not no_cache,
            verbose=verbose,
            progress=out,
        )
        if dry_run:
            program.save_companions(output, plan=save_plan)
        file = None if dry_run else str(program.save(output, plan=save_plan))
        beside = [str(path) for path in program.companion_files(output, plan=save_plan)]
        if report:
            write_together({report: program.report.to_html().encode()})
            beside.append(str(report))
        document = {"file": file, "companions": beside, **program.report.to_dict()}
        out.result(document, report_rows(program.report, file, beside))
