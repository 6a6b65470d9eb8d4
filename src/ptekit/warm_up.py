"""Have the worker do its imports while the caller does its own."""

from __future__ import annotations

import gc
import os
import sys
import tempfile
from collections.abc import Mapping
from importlib import import_module

from ptekit.targets.base import Target
from ptekit.upstream.runtime import stock_runtime
from ptekit.worker import Worker, shared_worker

_callers_variables = set(os.environ)
"""In a worker, those that a target did not set itself."""


def compiler_worker(target: Target) -> Worker:
    return shared_worker(target.sdk_python, target.compiler_environment())


def start_runtime(environment: Mapping[str, str] = {}, *, verbose: bool) -> None:
    worker = shared_worker(None, environment)
    worker.verbose = verbose
    worker.begin(_follow_caller, {**os.environ, **environment}, [os.path.abspath(path) for path in sys.path])
    worker.begin(stock_runtime)


def start_compiler(target: Target, *, verbose: bool) -> None:
    start_runtime(target.compiler_environment(), verbose=verbose)
    worker = compiler_worker(target)
    worker.verbose = verbose
    worker.begin(_import_compiler, target)


def _follow_caller(environment: dict[str, str], path: list[str]) -> None:
    """Since the worker started, the caller may have pointed at an SDK or at a target's package."""
    for name in _callers_variables - environment.keys():
        os.environ.pop(name, None)
    _callers_variables.clear()
    _callers_variables.update(environment)
    os.environ.update(environment, TMPDIR=tempfile.gettempdir())
    sys.path[:] = path


def _import_compiler(target: Target) -> None:
    target.start()
    shortcuts = ["ptekit.upstream.shortcuts"] if target.takes_shortcuts else []
    for module in ("executorch.exir", "ptekit.lowering.edge", *shortcuts, *target.compiler_modules):
        import_module(module)
    gc.collect()  # An earlier export's weights, held by cycles in its graphs.
    if not gc.get_freeze_count():
        gc.freeze()  # Later collections need not look at what the imports made.
