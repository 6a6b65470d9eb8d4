"""Leave out what ExecuTorch does between passes and never uses."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, get_type_hints
from unittest.mock import patch

import torch
from executorch.exir._serialize import _dataclass
from executorch.exir.backend import backend_api
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch import fx
from torch._export import utils
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx.graph import _PyTreeCodeGen
from torch.fx.passes.infra import partitioner
from torch.fx.passes.infra.partitioner import _DependencyViewer

_WEIGHT_INDEXES = ("inputs_to_parameters", "inputs_to_buffers", "inputs_to_lifted_tensor_constants")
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
        patch.object(Partitioner, "__call__", _indexing_weights_once(Partitioner.__call__)),
        patch.object(
            backend_api,
            "_get_node_list_with_same_tag",
            _indexing_weights_once(backend_api._get_node_list_with_same_tag),
        ),
        # The kernel that PyTorch would pick depends on the sizes, and asking would narrow their range.
        patch.object(torch._C, "_select_conv_backend", lambda *_, **__: torch._C._ConvBackend.Slow2d),  # type: ignore[attr-defined]
        patch.object(partitioner, "_DependencyViewer", _DependenciesOnUse),
        patch.object(_dataclass, "get_type_hints", _type_hints),  # Read again for each field of each node.
        patch.object(utils, "_materialize_cpp_cia_ops", _load_operators),  # Done again for each namespace.
    ):
        yield


class _DependenciesOnUse:
    """They take memory in the square of the nodes, and XNNPACK's partitioner has its own."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._viewer = cache(partial(_DependencyViewer, module))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewer(), name)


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


def _indexing_weights_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Asking whether a node is a weight lists all weights. For a function that changes no program's inputs."""

    def remembered(listing: Callable[[Any], Any]) -> property:
        known: dict[int, tuple[Any, Any]] = {}
        return property(lambda x: (known.get(id(x)) or known.setdefault(id(x), (x, listing(x))))[1])

    def run(*args: Any, **kwargs: Any) -> Any:
        indexes = {name: remembered(getattr(ExportGraphSignature, name).fget) for name in _WEIGHT_INDEXES}
        with patch.multiple(ExportGraphSignature, **indexes):  # type: ignore[call-overload]
            return function(*args, **kwargs)

    return run


def _copy_sharing_weights(program: ExportedProgram, compile_specs: Any) -> ExportedProgram:
    """Passes replace a weight, and never write into one."""
    weights = (*program.state_dict.values(), *program.constants.values())
    return copy.deepcopy(program, {id(x): x for x in weights if isinstance(x, torch.Tensor)})
