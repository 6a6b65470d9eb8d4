"""What a command prints: progress and errors on stderr, and its result, as text or JSON, on stdout."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stdout
from types import TracebackType
from typing import Any, Self

import typer
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from ptekit.errors import CheckError, PtekitError, UsageError
from ptekit.progress import Progress
from ptekit.report.terminal import Row, as_text, printable


def error_document(error: BaseException) -> str:
    check = {"check": error.check.to_dict()} if isinstance(error, CheckError) and error.check else {}
    return json.dumps({"error": str(error), **check}, indent=2)


class Output(Progress):
    def __init__(self, *, as_json: bool, verbose: bool = False) -> None:
        super().__init__()
        self._as_json, self._verbose = as_json, verbose
        # The streams are taken now, because the pipeline redirects them to hush other libraries.
        self._stdout = sys.stdout
        self._console = Console(file=sys.stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._spinner = Spinner("dots")
        self._live = Live(
            self._spinner, console=self._console, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(redirect_stdout(sys.stderr))  # A model's own prints must not break the JSON.
        self._stack.callback(self._live.stop)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stack.close()
        if not isinstance(error, Exception) or isinstance(error, BrokenPipeError):  # As after `| head`.
            return
        if self._verbose or not isinstance(error, PtekitError):
            traceback.print_exception(error)
        if not isinstance(error, PtekitError):
            error = PtekitError(f"a fault in ptekit itself: {error!r}. Please report it, with the traceback above.")
        self._console.print(Text.assemble(("error: ", "bold red"), printable(str(error))))
        if self._as_json:
            print(error_document(error), file=self._stdout)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1)

    def show(self, status: str) -> None:
        if self._console.is_terminal and not self._verbose:
            self._spinner.update(text=Text(status))
            self._live.start()

    def finish(self, stage: str, seconds: float) -> None:
        self._console.print(printable(f"{stage:<11}{seconds:.1f} s"), style="dim")

    def stream(self, text: str) -> None:
        """Show part of a result as it comes. Beside a JSON document, that is progress."""
        self._live.stop()
        print(
            printable(text, keep="\t"), end="", file=self._console.file if self._as_json else self._stdout, flush=True
        )

    def close_stream(self, document: dict[str, Any], summary: str) -> None:
        self.stream("\n")
        self._console.print(summary, style="dim")
        if self._as_json:
            self.result(document, ())

    def result(self, document: dict[str, Any], rows: Iterable[Row]) -> None:
        self._live.stop()
        print(json.dumps(document, indent=2) if self._as_json else as_text(rows), file=self._stdout)
