"""Decompose each kind of operation once and copy the parts. The stock code traces all of the graph, three times."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from executorch.exir._program_utils import _get_updated_graph_signature
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _is_preservable_cia_op
from torch.export import ExportedProgram, exported_program

from ptekit.upstream.decompositions import functional_trace
from ptekit.upstream.shortcuts.building import Builder
from ptekit.upstream.shortcuts.fakes import FakeCalls, UnusualError, fake_like, kind_of_call
from ptekit.upstream.torch_internals import is_operator, is_plain

Table = Mapping[Any, Any]


def decomposing_by_node(calls: FakeCalls) -> AbstractContextManager[Any]:
    stock = ExportedProgram.run_decompositions

    def run_decompositions(self: ExportedProgram, decomp_table: Table | None = None, **options: Any) -> Any:
        if decomp_table is not None and not options and all(map(is_plain, self.graph.nodes)):
            try:
                return _Decomposer(decomp_table, calls).run(self)
            except UnusualError:
                pass
        return stock(self, decomp_table, **options)

    return patch.object(ExportedProgram, "run_decompositions", run_decompositions)


class _Decomposer:
    def __init__(self, table: Table, calls: FakeCalls) -> None:
        self._table, self._builder = table, Builder(calls)
        self._templates: dict[Hashable, fx.Graph] = {}

    def run(self, program: ExportedProgram) -> ExportedProgram:
        if program.graph.find_nodes(op="get_attr") or program.graph_signature.buffers_to_mutate:
            raise UnusualError
        composite = set(filter(self._is_composite, {node.target for node in program.graph.nodes}))
        copies: dict[fx.Node, Any] = {}
        mode = program.graph.find_nodes(op="placeholder")[-1].meta["val"].fake_mode
        # A vendor's pass may have replaced or added a weight, and left its fake value out of step.
        stored = {**program.constants, **program.state_dict}
        weights = {
            x.arg.name: {"val": fake_like(stored[x.target], mode)}
            for x in program.graph_signature.input_specs
            if x.target
        }
        with (
            mode,
            enable_python_dispatcher(),
            torch.no_grad(),
            self._overrides(composite) as table,
        ):
            for node in program.graph.nodes:
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                if node.op == "placeholder":
                    copies[node] = self._builder.placeholder(node.name, node.meta | weights.get(node.name, {}))
                elif node.op == "output":
                    module = self._builder.module(args[0])
                elif node.target is operator.getitem and not isinstance(args[0], fx.Node):
                    copies[node] = args[0][args[1]]
                elif node.target in composite:
                    copies[node] = self._parts(node, args, kwargs, table)
                else:
                    copies[node] = self._builder.call(node.target, args, kwargs, node.meta)
        module.meta.update(program.graph_module.meta)
        return program._update(module, _get_updated_graph_signature(program.graph_signature, module))

    def _is_composite(self, target: Any) -> bool:
        """One that may return a view of its input is taken apart whatever the table says."""
        return is_operator(target) and (
            target in self._table or (target._can_decompose() and not _is_preservable_cia_op(target))
        )

    @contextmanager
    def _overrides(self, composite: set[Any]) -> Iterator[Table]:
        """Have the dispatcher keep whole what the table leaves out, and give the rest of the table."""
        split = exported_program._split_decomp_table_to_cia_and_python_decomp
        overrides, table = split(dict(self._table)) if composite else ({}, {})
        with exported_program._override_composite_implicit_decomp(overrides):
            yield table

    def _parts(self, node: fx.Node, args: Any, kwargs: Any, table: Table) -> Any:
        sources: list[fx.Node] = []
        fx.map_arg((args, kwargs), sources.append)
        key = kind_of_call(node.target, *fx.map_arg((args, kwargs), lambda x: x.meta["val"]))
        if key not in self._templates:
            self._templates[key] = _template(node.target, args, kwargs, sources, table)
        template = self._templates[key]
        copies: dict[fx.Node, Any] = dict(zip(template.find_nodes(op="placeholder"), sources, strict=True))
        for part in template.nodes:
            if part.op == "call_function":
                own = fx.map_arg((part.args, part.kwargs), copies.__getitem__)
                copies[part] = self._builder.call(part.target, *own, node.meta)
        return fx.map_arg(template.output_node().args[0], copies.__getitem__)


def _template(target: Any, args: Any, kwargs: Any, sources: list[fx.Node], table: Table) -> fx.Graph:
    def run(*values: Any) -> Any:
        supply = iter(values)
        own_args, own_kwargs = fx.map_arg((args, kwargs), lambda _: next(supply))
        return target(*own_args, **own_kwargs)

    # The tracer tells inputs apart by identity.
    values = [x.detach() if isinstance(x := source.meta["val"], torch.Tensor) else x for source in sources]
    graph = functional_trace(run, values, table).graph
    if graph.find_nodes(op="get_attr") or not all(map(is_plain, graph.nodes)):
        raise UnusualError
    graph.eliminate_dead_code()
    return graph
