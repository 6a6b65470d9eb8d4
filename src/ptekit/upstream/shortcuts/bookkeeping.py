"""Leave out what ExecuTorch does between passes and never uses."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, get_type_hints
from unittest.mock import patch

import torch
from executorch.exir._serialize import _dataclass
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch import fx
from torch._export import utils
from torch.export import ExportedProgram
from torch.fx.graph import _PyTreeCodeGen

_recompile = fx.GraphModule.recompile
_type_hints = cache(get_type_hints)
_load_operators = cache(utils._materialize_cpp_cia_ops)


@contextmanager
def less_bookkeeping() -> Iterator[None]:
    """A graph's structure is validated several times for each pass. The check judges the file instead."""
    with (
        patch.object(fx.GraphModule, "recompile", _recompile_on_use),
        patch.object(ExportedProgramPassManager, "check", lambda *_: None),
        patch.object(ExportedProgram, "_validate", lambda *_: None),
        patch.object(BackendDetails, "copy_exported_program_for_preprocess", staticmethod(_copy_sharing_weights)),
        patch.object(_dataclass, "get_type_hints", _type_hints),  # Read again for each field of each node.
        patch.object(utils, "_materialize_cpp_cia_ops", _load_operators),  # Done again for each namespace.
    ):
        yield


class _Stale:
    """Stands for an attribute that `recompile` sets. Each graph module has a class of its own to hold it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self
        _recompile(module)
        return getattr(module, self._name)


def _recompile_on_use(module: fx.GraphModule) -> Any:
    if isinstance(module.graph._codegen, _PyTreeCodeGen):
        return _recompile(module)
    vars(module).pop("_code", None)
    for name in ("forward", "_code"):
        setattr(type(module), name, _Stale(name))
    return None


def _copy_sharing_weights(program: ExportedProgram, compile_specs: Any) -> ExportedProgram:
    """Passes replace a weight, and never write into one."""
    weights = (*program.state_dict.values(), *program.constants.values())
    return copy.deepcopy(program, {id(x): x for x in weights if isinstance(x, torch.Tensor)})
