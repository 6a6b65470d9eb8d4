"""Have the worker do its imports while the caller does its own."""

from __future__ import annotations

import gc
from importlib import import_module

from ptekit.targets.base import Target
from ptekit.upstream.runtime import stock_runtime
from ptekit.worker import shared_worker


def start_runtime(*, verbose: bool) -> None:
    worker = shared_worker()
    worker.verbose = verbose
    worker.begin(stock_runtime)


def start_compiler(target: Target, *, verbose: bool) -> None:
    start_runtime(verbose=verbose)
    shared_worker().begin(_import_compiler, target)


def _import_compiler(target: Target) -> None:
    target.start()
    for module in ("executorch.exir", "ptekit.lowering", *target.compiler_modules):
        import_module(module)
    gc.collect()  # An earlier export's weights, held by cycles in its graphs.
