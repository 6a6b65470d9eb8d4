"""The command line: argument parsing and printing only. Each command imports what it needs, so --help is instant."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import ptekit
from ptekit.cli.check import check_command
from ptekit.cli.export import export_command
from ptekit.cli.options import File, Json, Method, Verbose

app = typer.Typer(
    help="Turn a PyTorch model into a checked, fast ExecuTorch program (.pte).",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ptekit {ptekit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command("export")(export_command)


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


app.command("check")(check_command)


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
            file, jobs=jobs, ray=ray, verbose=verbose, on_entry=lambda x: out.finish(f"{x.status} {x.name} ", x.seconds)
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
    gc.set_threshold(100_000)  # The imports make millions of objects, nearly all of which stay alive.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:  # Under nohup it is not.
            signal.signal(ending, lambda number, _: sys.exit(128 + number))  # So that drafts are removed.
    try:
        sys.exit(app(prog_name="ptekit", standalone_mode="--json" not in sys.argv))
    except typer.TyperException as error:
        from ptekit.cli.output import error_document

        typer.echo(f"error: {error.format_message()}", err=True)
        typer.echo(error_document(ptekit.PtekitError(error.format_message())))
        sys.exit(error.exit_code)
