"""The errors that a user can fix, and help in wording them."""

from __future__ import annotations

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ptekit.report import CheckReport

_PACKAGES = sysconfig.get_path("purelib")
_LIBRARY_FOLDERS = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), _PACKAGES, "<")
_MACHINERY = ("torch", "torchao", "executorch", "sympy", "numpy", "ptekit")


class PtekitError(Exception):
    """Something that the user can fix. The message gives the cause and the fix."""


class UsageError(PtekitError):
    """An option has a value that means nothing."""


class CompilerFaultError(PtekitError):
    """We found a fault in what a compiler made. As after its own errors, the operation to blame is looked for."""


class UnlowerableError(PtekitError):
    """The graph does not lower to what the runtime can run, wherever its operations are placed."""

    def __init__(self, message: str, operation: int | None = None) -> None:
        super().__init__(message)
        self.operation = operation
        """The origin mark of the first at fault, where that is known without a search."""


class NothingToQuantizeError(PtekitError):
    """The model has no operation that the target runs in that precision."""


class CheckError(PtekitError):
    """The program failed its check. `check` holds what was measured."""

    def __init__(self, message: str, check: CheckReport | None = None) -> None:
        super().__init__(message)
        self.check = check


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Name the valid choices nearest to `name`, as a sentence."""
    by_lowercase = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=3, cutoff=0)
    return f"Nearest: {', '.join(by_lowercase[choice] for choice in nearest)}."


def describe(error: BaseException) -> str:
    """Shorten another library's exception to its first lines and the last line of the user's code that it passed."""
    # ExecuTorch's pass manager says only which pass failed, and chains the reason.
    if type(error) is Exception and error.__cause__:
        return f"{str(error).partition(' after the following')[0]}: {describe(error.__cause__)}"
    lines = [line.strip()[:300] for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if line != "Suggested fixes:"]
    summary = "\n  ".join(lines[:3])
    if isinstance(error, PtekitError):
        return summary
    line = _text(users_frame(traceback.extract_tb(error.__traceback__)))
    return f"{type(error).__name__}: {summary}" + (f"\n  At {line}" if line else "")


def users_frame(frames: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """Give the innermost frame that is not a library's."""
    return next((x for x in reversed(list(frames)) if not x.filename.startswith(_LIBRARY_FOLDERS)), None)


def is_model_code(filename: str) -> bool:
    """Tell the user's code, and that of a library of models, from the code that traces it."""
    if filename.startswith(_PACKAGES):
        return Path(filename).relative_to(_PACKAGES).parts[0] not in _MACHINERY
    return not filename.startswith(_LIBRARY_FOLDERS) or filename in ("<stdin>", "<string>")


def model_frame(frames: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """Give the user's innermost frame or, where all of the model comes from a library, that library's."""
    own = [frame for frame in frames if is_model_code(frame.filename) and frame.filename != "<string>"]
    return users_frame(own) or (own[-1] if own else None)


def model_line(frames: Iterable[traceback.FrameSummary]) -> str | None:
    return _text(model_frame(frames))


def _text(frame: traceback.FrameSummary | None) -> str | None:
    return frame and f"{frame.filename}:{frame.lineno}: {frame.line}".removesuffix(": ")


@contextmanager
def explained(what: str, fix: str = "") -> Iterator[None]:
    """Turn another library's exception into a PtekitError that says what failed and what to do."""
    try:
        yield
    except PtekitError:
        raise
    except Exception as error:
        raise PtekitError(f"{what}: {describe(error)}" + (f"\n  {fix}" if fix else "")) from error
