"""Leave the caller's process and module as we found them."""

from __future__ import annotations

import copy
import gc
import io
import logging
import multiprocessing
import os
import random
import sys
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

import numpy as np
import torch
from torch import nn

from ptekit.python_state import is_helper, kept_values
from ptekit.tensors import Tensors, fresh_copies
from ptekit.upstream.wrappers import run_plainly

Runner = Callable[[Tensors], Tensors]

# Tracing and everything saved below belong to the whole process, so jobs take turns.
_turn = threading.RLock()
_is_fork = False


def _note_fork() -> None:
    global _turn, _is_fork
    _turn, _is_fork = threading.RLock(), True


os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def undisturbed_process(*, verbose: bool) -> Iterator[None]:
    """Restore random state, logging, warnings and the environment afterwards; meanwhile hush other libraries."""
    with _turn, ExitStack() as stack, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        stack.enter_context(torch.inference_mode(False))  # Its tensors count no writes, and have no gradients.
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)  # Tracing makes millions of objects, nearly all of which stay alive.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(_restore_logging, logging.root.level, logging.root.handlers[:], logging.root.manager.disable)
        if _is_fork or multiprocessing.parent_process():
            # OpenMP would wait forever for the threads that stayed behind in the parent.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if not verbose:
            warnings.simplefilter("ignore")
            logging.disable(logging.CRITICAL)
            stack.enter_context(_hushed_streams())
        yield


class _Valve(io.TextIOBase):
    """Drops text until it is opened. A logger that a library makes meanwhile keeps this stream, and must work later."""

    def __init__(self) -> None:
        self.outlet: Any = None

    def write(self, text: str) -> int:
        return len(text) if self.outlet is None else int(self.outlet.write(text))


@contextmanager
def _hushed_streams() -> Iterator[None]:
    out, err = _Valve(), _Valve()
    outlets = sys.stdout, sys.stderr
    try:
        with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
            yield
    finally:
        out.outlet, err.outlet = outlets


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


def _restore_logging(level: int, handlers: list[logging.Handler], disabled: int) -> None:
    logging.root.setLevel(level)
    logging.root.handlers[:] = handlers
    logging.disable(disabled)


@contextmanager
def borrowed(module: nn.Module, *, copy_weights: bool = False) -> Iterator[nn.Module]:
    """Lend `module` on the CPU, in eval mode and with a private copy of its state, so that each loan starts alike.

    `copy_weights` is for running the user's own code, which may write into its parameters. A deep copy would not do:
    it fails on a module that holds a lock or a file, and its closures and hooks would still reach the original.
    """
    parts = [*module.modules(), *{id(x): x for _, x in kept_values(module) if is_helper(x)}.values()]
    originals = [(part, dict(vars(part))) for part in parts]
    was_training = module.training
    clones: dict[int, Any] = {id(x): x for x in module.parameters() if x.device.type == "cpu" and not copy_weights}
    storages: dict[int, Any] | None = {} if copy_weights else None  # A trace cannot take views of its state.
    try:
        for part, attributes in originals:
            vars(part).update({name: _private_copy(x, clones, storages) for name, x in attributes.items()})
            run_plainly(part)
        if any(part.training for part in module.modules()):
            _set_mode(module, training=False)
        with torch.no_grad():
            yield module
    finally:
        # An overridden train() may have side effects to undo, such as merged adapter weights.
        if was_training:
            _set_mode(module, training=True)
        for part, attributes in originals:
            vars(part).clear()
            vars(part).update(attributes)


@contextmanager
def running(module: nn.Module, *, copy_weights: bool = False) -> Iterator[Runner]:
    """Borrow a flat module to call on copies: a model may write into its inputs, or return its own state."""
    with borrowed(module, copy_weights=copy_weights):
        yield lambda inputs: fresh_copies(module(*fresh_copies(inputs)))


def _set_mode(module: nn.Module, *, training: bool) -> None:
    with suppress(NotImplementedError):  # A captured graph has its mode built in, and raises this.
        module.train(training)


def _on_cpu(x: torch.Tensor, storages: dict[int, Any] | None) -> torch.Tensor:
    """With `storages` as its memo, a view stays a view of its base's copy."""
    if not isinstance(x, nn.Parameter):
        keeps_views = storages is not None and x.device.type == "cpu"
        return copy.deepcopy(x.detach(), storages) if keeps_views else x.detach().to("cpu", copy=True)
    return copy.deepcopy(x) if x.device.type == "cpu" else nn.Parameter(x.detach().cpu(), x.requires_grad)


def _private_copy(value: Any, clones: dict[int, Any], storages: dict[int, Any] | None) -> Any:
    if id(value) in clones:
        return clones[id(value)]
    if isinstance(value, torch.Tensor):
        clones[id(value)] = _on_cpu(value, storages)
    elif type(value) is np.ndarray:
        clones[id(value)] = value.copy()
    elif type(value) is tuple:
        clones[id(value)] = tuple(_private_copy(item, clones, storages) for item in value)
    elif type(value) in (dict, OrderedDict, defaultdict, list, deque):
        clones[id(value)] = container = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            container[key] = _private_copy(item, clones, storages)
    return clones.get(id(value), value)
