"""Build a graph node by node, with the shapes that tracing would record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ptekit.upstream.shortcuts.fakes import FakeCalls, short_name


class Builder:
    """For use under the placeholders' fake mode."""

    def __init__(self, calls: FakeCalls) -> None:
        self.graph, self._calls = fx.Graph(), calls
        self._sizes: dict[Any, fx.Node] = {}

    def placeholder(self, name: str, meta: Mapping[str, Any]) -> fx.Node:
        node = self.graph.placeholder(name)
        node.target, node.meta = node.name, dict(meta)
        return node

    def call(self, target: Any, args: Any, kwargs: Any, meta: Mapping[str, Any]) -> Any:
        """A size is read from an input where one has it. Read from inside a partition, it would cut that in two."""
        value = self._calls(target, *fx.map_arg((args, kwargs), lambda x: x.meta["val"]))
        if isinstance(value, int | float):
            return value
        if isinstance(value, torch.SymInt):
            if (size := value.node.expr).is_number:
                return int(size)
            if size in self._sizes:
                return self._sizes[size]
            target, args = self._in_an_input(size) or (target, args)
        node = self.graph.create_node("call_function", target, tuple(args), kwargs, short_name(target))
        node.meta = {**meta, "val": value}
        if isinstance(value, torch.SymInt):
            self._sizes[value.node.expr] = node
        return node

    def _in_an_input(self, size: Any) -> tuple[Any, tuple[fx.Node, int]] | None:
        for node in self.graph.find_nodes(op="placeholder"):
            for axis, own in enumerate(node.meta["val"].shape):
                if isinstance(own, torch.SymInt) and own.node.expr == size:
                    return torch.ops.aten.sym_size.int, (node, axis)
        return None

    def module(self, outputs: Any) -> fx.GraphModule:
        self.graph.output(tuple(outputs))
        self.graph.eliminate_dead_code()
        return fx.GraphModule(torch.nn.Module(), self.graph)
