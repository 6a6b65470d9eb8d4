"""The command line: argument parsing and printing only. Each command imports what it needs, so --help is instant."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

import ptekit
from ptekit.errors import UsageError

app = typer.Typer(
    help="Turn a PyTorch model into a checked, fast ExecuTorch program (.pte).",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODELS = "A Hugging Face id or folder, torchvision:NAME, example:NAME, file.py:factory or a .pt2 file."
File = Annotated[Path, typer.Argument(help="A .pte file.")]
Method = Annotated[str | None, typer.Option(help="One of the program's methods.  [default: forward]")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and progress on stderr.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show other libraries' logs, and tracebacks.")]
Data = Annotated[
    str | None, typer.Option(help="A folder of images or audio, a text, a table of sentences, an .npz, or 'random'.")
]
TextColumn = Annotated[list[str] | None, typer.Option(help="The table's text column. Give it twice for pairs.")]
LabelColumn = Annotated[str | None, typer.Option(help="The table's label column.")]
Weights = Annotated[str | None, typer.Option(help="A state dict or safetensors file to load strictly, or 'random'.")]
MaxDrop = Annotated[
    float | None,
    typer.Option(help="What quantization may cost.  [default: 1 point of the task's metric, or 5% of perplexity]"),
]
MinSqnr = Annotated[
    float | None, typer.Option(help="The least SQNR in dB.  [default: fp32 50, tf32 and fp16 30, else 20]")
]
CheckSamples = Annotated[
    int | None, typer.Option(help="How many samples to run through the file.  [default: by target]")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ptekit {ptekit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def export(
    model: Annotated[str, typer.Argument(help=_MODELS)],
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


@app.command()
def run(
    file: File,
    inputs: Annotated[
        list[str] | None, typer.Argument(help="Texts, image or audio files, an .npz, or an .npy for each input.")
    ] = None,
    method: Method = None,
    pair: Annotated[str | None, typer.Option(help="A second text, for models that take pairs.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the outputs in this .npz file.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a program on this host, with its own preprocessing and label names. With no input, run its example."""
    from ptekit.cli.output import Output
    from ptekit.warm_up import start_runtime

    with Output(as_json=as_json, verbose=verbose) as out:
        start_runtime(verbose=verbose)
        from ptekit.cli.run import run_file

        out.result(*run_file(file, method, inputs or [], pair, top, output, verbose=verbose))


@app.command()
def generate(
    file: File,
    prompt: Annotated[str, typer.Argument(help="A text, a recording for a speech model, or - to read stdin.")],
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The most tokens to write.  [default: 256; with an encoder, all that fit]")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Sample at this temperature.  [default: 0, or 1 with --top-k or --top-p]")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest tokens up to this share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Make sampling repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    no_chat: Annotated[bool, typer.Option("--no-chat", help="Continue the prompt as it is, with no template.")] = False,
    language: Annotated[str | None, typer.Option(help="A recording's language, such as en.  [default: detect]")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write text with a language or speech model's program, on this host."""
    from ptekit.cli.output import Output
    from ptekit.warm_up import start_runtime

    with Output(as_json=as_json, verbose=verbose) as out:
        start_runtime(verbose=verbose)
        from ptekit.cli.generate import generate_text

        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        options = {"max_new_tokens": max_new_tokens, "system": system, "chat": not no_chat, "language": language}
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
        generate_text(file, prompt, sampling | options, out, verbose=verbose)


@app.command()
def check(
    file: File,
    model: Annotated[str | None, typer.Option(help=f"Compare with this model, not the golden cases. {_MODELS}")] = None,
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


@app.command()
def build(
    file: Annotated[Path, typer.Argument(help="The build file.")] = Path("ptekit.toml"),
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", help="How many exports at once.  [default: by cores and memory]")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run them on this Ray cluster.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export models by targets by precisions, and skip what is already done."""
    from ptekit.cli.build import manifest_rows
    from ptekit.cli.output import Output

    with Output(as_json=as_json, verbose=verbose) as out:
        out.show("Building")
        manifest = ptekit.build(
            file, jobs=jobs, ray=ray, on_entry=lambda x: out.finish(f"{x.status} {x.name} ", x.seconds)
        )
        out.result(manifest.to_dict(), manifest_rows(manifest))
    raise typer.Exit(1 if manifest.failures else 0)


@app.command()
def inspect(
    file: File,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Print only the kernels, as EXECUTORCH_SELECT_OPS_LIST takes them.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Describe any program without running it: methods, delegates, kernels, bytes, memory and origin."""
    from ptekit.cli.looking import inspection_rows
    from ptekit.cli.output import Output

    with Output(as_json=as_json) as out:
        about = ptekit.inspect(file)
        if kernels and not as_json:
            out.stream(",".join(about.kernels) + "\n")
        else:
            out.result({"file": str(file), **about.to_dict()}, inspection_rows(str(file), about))


@app.command()
def profile(
    file: File,
    method: Method = None,
    etdump: Annotated[Path | None, typer.Option(help="Read this dump from a device, and run nothing here.")] = None,
    etrecord: Annotated[Path | None, typer.Option(help="The ETRecord.  [default: the one beside the file]")] = None,
    ticks_per_ms: Annotated[float, typer.Option(help="The speed of the dump's clock.")] = 1e6,
    top: Annotated[int, typer.Option(min=1, help="How many rows of each table to show.")] = 12,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show where a program's time goes: by delegate, by operator and by module."""
    from ptekit.cli.looking import profile_rows
    from ptekit.cli.output import Output

    with Output(as_json=as_json, verbose=verbose) as out:
        result = ptekit.profile(file, method=method, etdump=etdump, etrecord=etrecord, ticks_per_ms=ticks_per_ms)
        out.result({"file": str(file), **result.to_dict()}, profile_rows(result, top))


@app.command()
def targets(as_json: Json = False) -> None:
    """List the targets, their chips and precisions, and what is installed."""
    from ptekit.cli.output import Output
    from ptekit.cli.targets import describe_targets

    with Output(as_json=as_json) as out:
        out.result(*describe_targets())


def main() -> None:
    # By default torch's idle threads spin, and take cores from the worker and from other exports.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        sys.exit(app(prog_name="ptekit", standalone_mode="--json" not in sys.argv))
    except typer.TyperException as error:
        from ptekit.cli.output import error_document

        typer.echo(f"error: {error.format_message()}", err=True)
        typer.echo(error_document(ptekit.PtekitError(error.format_message())))
        sys.exit(error.exit_code)
