"""Ask another Python what it has, without importing any of it."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from ptekit.errors import PtekitError, explained

_OLDEST = [3, 10]
_MISSING = "[name for name in sys.argv[1:] if not importlib.util.find_spec(name)]"
_VERSIONS = "{x.metadata['Name']: x.version for x in reversed(list(importlib.metadata.distributions()))}"


def missing_modules(names: Sequence[str], python: str | None) -> list[str]:
    if python is None:
        return [name for name in names if not find_spec(name)]
    return list(_ask(python, _MISSING, *names))


def require_compiler(python: str) -> None:
    """Refuse an interpreter that cannot lower, or whose files may be too new for our runtime."""
    if _ask(python, "sys.version_info[:2]") < _OLDEST:
        raise PtekitError(f"--sdk-python {python} is older than Python 3.10. Name a newer interpreter.")
    theirs, ours = _ask(python, _VERSIONS).get("executorch"), version("executorch")
    if theirs is None or _release(theirs) > _release(ours):
        raise PtekitError(
            f"--sdk-python {python} needs ExecuTorch {ours} or older, and has {theirs or 'none'}.\n"
            f"  On Python 3.10, run: {python} -m pip install executorch==1.5.1 torch==2.14.1"
        )


def _release(text: str) -> list[int]:
    return [int(part) for part in text.split(".")[:2]]


def _ask(python: str, expression: str, *arguments: str) -> Any:
    imports = "import sys; sys.path[:] = filter(None, sys.path); import importlib.metadata, importlib.util, json"
    with explained(f"cannot run --sdk-python {python}", "Name a Python interpreter, such as sdk-venv/bin/python."):
        command = [python, "-E", "-c", f"{imports}; print(json.dumps({expression}))", *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        if done.returncode:
            raise OSError(f"it exited with status {done.returncode}")
        return json.loads(done.stdout.splitlines()[-1])
