"""An `ExportPass` traces the whole graph again, even to change nothing. Do that without the tracer's machinery."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from executorch.exir import pass_base
from executorch.exir.delegate import executorch_call_delegate
from torch import fx
from torch._export import pass_base as torch_pass_base
from torch.fx.node import map_aggregate
from torch.fx.proxy import _COPY_META_FIELDS
from torch.fx.traceback import set_current_meta

from ptekit.upstream.shortcuts.fakes import FakeCalls, UnusualError, is_literal, short_name

_INHERITED = (*_COPY_META_FIELDS, "stack_trace")


@contextmanager
def quick_replays(calls: FakeCalls) -> Iterator[None]:
    bases = {
        pass_base._ExportPassBase: pass_base.ProxyValue,
        torch_pass_base._ExportPassBaseDeprecatedDoNotUse: torch_pass_base.ProxyValue,
    }
    with ExitStack() as stack:
        for base, wrapper in bases.items():
            stack.enter_context(patch.object(base, "_fx", _quick_call(base._fx, wrapper, calls)))
            stack.enter_context(patch.object(base.ExportInterpreter, "run_node", _run_node))
        yield


def _run_node(self: Any, node: fx.Node) -> Any:
    self.node = self.callback.replayed_node = node
    args, kwargs = fx.map_arg((node.args, node.kwargs), self.env.__getitem__)
    return getattr(self, node.op)(node.target, args, kwargs)


def _quick_call(stock: Any, wrapper: Any, calls: FakeCalls) -> Any:
    def node_of(x: Any) -> Any:
        if type(x) is wrapper:
            return x.node
        if is_literal(x):
            return x
        raise UnusualError

    def value_of(x: Any) -> Any:
        return x.data if type(x) is wrapper else x

    def call(self: Any, kind: str, target: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        replayed = self.replayed_node
        if target is executorch_call_delegate:
            # The stock code runs the whole partition to find what its nodes already say.
            known = tuple(node.meta["val"] for node in args[0].original_module.graph.output_node().args[0])
            with patch.object(self.interpreter, kind, lambda *_: known), set_current_meta(replayed):
                return stock(self, kind, target, args, kwargs, meta)
        with suppress(UnusualError):
            if kind == "call_function" and torch.Tag.data_dependent_output not in getattr(target, "tags", ()):
                sources = map_aggregate((args, kwargs), node_of)
                value = calls(target, *map_aggregate((args, kwargs), value_of))
                node = self.tracer.graph.create_node(kind, target, *sources, name=short_name(target))
                node.meta = {key: replayed.meta[key] for key in _INHERITED if key in replayed.meta}
                node.meta.update(meta.data, val=value, tensor_meta=map_aggregate(value, lambda _: None))
                return wrapper(value, fx.Proxy(node, self.tracer))
        with set_current_meta(replayed):
            return stock(self, kind, target, args, kwargs, meta)

    return call
