"""`ptekit check`. What it needs is imported when it runs, so that --help is instant."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

import ptekit
from ptekit.cli.options import (
    MODELS,
    CheckSamples,
    Data,
    File,
    Json,
    LabelColumn,
    MaxDrop,
    Method,
    MinSqnr,
    TextColumn,
    Verbose,
    Weights,
)
from ptekit.errors import UsageError


def check_command(
    file: File,
    model: Annotated[str | None, typer.Option(help=f"Compare with this model, not the golden cases. {MODELS}")] = None,
    data: Data = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    weights: Weights = None,
    precision: Annotated[
        str | None, typer.Option("--precision", "-p", help="The precision of a file that does not state its own.")
    ] = None,
    max_drop: MaxDrop = None,
    min_sqnr: MinSqnr = None,
    check_samples: CheckSamples = None,
    write_inputs: Annotated[
        Path | None, typer.Option(help="Only write the golden inputs into this folder, as raw files for a device.")
    ] = None,
    outputs: Annotated[Path | None, typer.Option(help="Judge what a device gave for those, in this folder.")] = None,
    method: Method = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a program against the golden cases saved beside it, or against a model and data."""
    from ptekit.cli.output import Output
    from ptekit.report.terminal import check_rows, listed
    from ptekit.warm_up import start_runtime

    with Output(as_json=as_json, verbose=verbose) as out:
        if write_inputs:
            if outputs or model or data:
                raise UsageError("--write-inputs checks nothing. Run the files on the device, then pass --outputs.")
            files = list(map(str, import_module("ptekit.recheck").write_inputs(file, write_inputs, method=method)))
            out.result({"file": str(file), "written": files}, listed("Written", files[::-1]))
            return
        if not outputs:
            start_runtime(verbose=verbose)
        report = ptekit.check(
            file,
            model,
            data=data,
            text_columns=text_column or (),
            label_column=label_column,
            weights=weights,
            precision=precision,
            check_samples=check_samples,
            max_drop=max_drop,
            min_sqnr=min_sqnr,
            outputs=outputs,
            method=method,
            verbose=verbose,
            progress=out,
        )
        out.result({"file": str(file), "check": report.to_dict()}, [("Passed", str(file)), *check_rows(report)])
