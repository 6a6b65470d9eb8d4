"""After partitioning, give the operators of `ptekit.attention` their caches and ExecuTorch's LLM operators."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument

from ptekit.nodes import operator_name
from ptekit.upstream.exir import ops

aten = ops.edge.aten

PREFIX = "ptekit_cache_"
_INHERITED = ("debug_handle", "custom", "nn_module_stack")  # So that a profile finds their module.
_SOURCE_LENGTH = f"{PREFIX}source_length"

Shape = Sequence[int]


def add_caches(programs: Sequence[ExportedProgram]) -> bool:
    """Tell whether there were any. None needs initial values, since a slot is written before it is read."""
    ours = [(x, node) for x in programs for node in x.graph.nodes if operator_name(node).startswith("ptekit::")]
    if any(operator_name(node) != "ptekit::last" for _, node in ours):
        import_module("executorch.extension.llm.custom_ops.custom_ops")
    writers = {id(program): _Writer(program) for program in programs}
    remembered: list[Shape] = []
    for program, node in sorted(ours, key=lambda pair: operator_name(pair[1]) != "ptekit::remember"):
        writer, kind = writers[id(program)], operator_name(node).partition("::")[2]
        writer.meta = {key: node.meta[key] for key in _INHERITED if key in node.meta}
        with program.graph.inserting_before(node):
            if kind == "remember":
                remembered = [(1, node.args[2], *x.meta["val"].shape[2:]) for x in node.args[1]]
            result = getattr(writer, kind)(*node.args, *([remembered] if kind in ("remember", "recall") else []))
        for spec in program.graph_signature.output_specs:
            spec.arg = TensorArgument(result.name) if spec.arg.name == node.name else spec.arg
        node.replace_all_uses_with(result)
        program.graph.erase_node(node)
    for program in programs if ours else ():
        program.graph_module.recompile()
    return any(writer.buffers for writer in writers.values())


class _Writer:
    """Adds nodes with no shapes: the passes that follow trace the graph again."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._graph = program, program.graph
        self.buffers: dict[str, fx.Node] = {}
        self.meta: dict[str, Any] = {}
        self._known: dict[Any, fx.Node] = {}

    def last(self, states: fx.Node) -> fx.Node:
        return self._call(aten.slice_copy.Tensor, states, 1, -1)

    def remember(self, states: fx.Node, tensors: Sequence[fx.Node], slots: int, shapes: Sequence[Shape]) -> fx.Node:
        for index, (x, shape) in enumerate(zip(tensors, shapes, strict=True)):
            self._write(x, self._buffer(f"{PREFIX}source_{index}", shape), 0)
        length = self._call(aten.full.default, [1, 1, 1, 1], self._length(states), dtype=torch.long)
        self._write(length, self._buffer(_SOURCE_LENGTH, (1, 1, 1, 1), torch.long), 0)
        return states

    def recall(self, query: fx.Node, layer: int, scale: float, shapes: Sequence[Shape]) -> fx.Node:
        key, value = (self._buffer(f"{PREFIX}source_{i}", shapes[i]) for i in (2 * layer, 2 * layer + 1))
        # The operator reads as many keys as its start and its queries add up to.
        length = self._buffer(_SOURCE_LENGTH, (1, 1, 1, 1), torch.long)
        start = self._number(self._once(aten.sub.Scalar, length, self._length(query)))
        return self._call(ops.edge.llama.custom_sdpa.default, query, key, value, start, None, 0.0, False, scale)

    def attend(
        self,
        query: fx.Node,
        key: fx.Node,
        value: fx.Node,
        start: fx.Node,
        bias: fx.Node | None,
        slots: int,
        scale: float,
        cap: float | None,
    ) -> fx.Node:
        (_, _, heads, width), key_heads = query.meta["val"].shape, key.meta["val"].shape[2]
        is_fused = bias is None or (cap is None and bias.meta["val"].shape[0] == 1)
        caches = []
        for x in (key, value):
            # For plain products the heads come first, so that no step has to transpose a cache.
            shape = (1, slots, key_heads, width) if is_fused else (key_heads, slots, 1, width)
            caches.append(cache := self._buffer(f"{PREFIX}{len(self.buffers)}", shape))
            self._write(x if is_fused else self._call(aten.permute_copy.default, x, [2, 1, 0, 3]), cache, start)
        if bias is None:
            return self._call(
                ops.edge.llama.custom_sdpa.default, query, *caches, self._number(start), None, 0.0, True, scale
            )
        length = self._length(query)
        end = self._number(self._once(aten.add.Scalar, start, length), most=slots)
        key, value = (self._call(aten.slice_copy.Tensor, cache, 1, 0, end) for cache in caches)
        bias = self._once(aten.slice_copy.Tensor, bias, 2, 0, end)
        if is_fused:
            mask = self._once(aten.squeeze_copy.dims, bias, (0,))
            return self._call(ops.edge.llama.custom_sdpa.default, query, key, value, 0, mask, 0.0, False, scale)
        key, value = (self._view(x, key_heads, end, width) for x in (key, value))
        columns = self._view(self._call(aten.permute_copy.default, query, [0, 2, 1, 3]), key_heads, -1, width)
        scores = self._call(aten.bmm.default, key, self._call(aten.permute_copy.default, columns, [0, 2, 1]))
        scores = self._view(self._call(aten.permute_copy.default, scores, [0, 2, 1]), heads, length, end)
        scores = self._call(aten.mul.Scalar, scores, scale / (cap or 1))
        if cap:
            scores = self._call(aten.mul.Scalar, self._call(aten.tanh.default, scores), cap)
        weights = self._call(aten._softmax.default, self._call(aten.add.Tensor, scores, bias), 2, False)
        mixed = self._call(aten.bmm.default, self._view(weights, key_heads, -1, end), value)
        return self._call(aten.permute_copy.default, self._view(mixed, 1, heads, length, width), [0, 2, 1, 3])

    def _write(self, x: fx.Node, cache: fx.Node, start: fx.Node | int) -> None:
        position = start if isinstance(start, int) else self._number(start)
        self._call(torch.ops.llama.update_cache.default, x, cache, position)

    def _buffer(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> fx.Node:
        """One that the signature calls mutated, so that the runtime plans memory for it that outlasts a call."""
        if name not in self.buffers:
            first, signature = next(iter(self._graph.nodes)), self._program.graph_signature
            with self._graph.inserting_before(first):
                node = self.buffers[name] = self._graph.placeholder(name)
            self._program.state_dict[name] = stored = torch.empty(tuple(shape), dtype=dtype)
            node.meta["val"] = first.meta["val"].fake_mode.from_tensor(stored, static_shapes=True)
            signature.input_specs.insert(0, InputSpec(InputKind.BUFFER, TensorArgument(name), name, persistent=True))
            signature.output_specs.insert(0, OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(name), name))
            output = self._graph.output_node()
            output.args = ((node, *output.args[0]),)
        return self.buffers[name]

    def _number(self, x: fx.Node, most: int | None = None) -> fx.Node:
        number = self._once(torch.ops.aten._local_scalar_dense.default, x)
        if most and not number.users:  # Memory is planned by the bound. Below 2, tracing would ask about each size.
            self._call(torch.ops.aten.sym_constrain_range.default, number, min=2, max=most)
        return number

    def _length(self, x: fx.Node) -> fx.Node | int:
        size = x.meta["val"].shape[1]
        if isinstance(size, int):
            return size
        if size.node.expr not in self._known:
            self._known[size.node.expr] = self._call(torch.ops.aten.sym_size.int, x, 1)
        return self._known[size.node.expr]

    def _view(self, x: fx.Node, *shape: fx.Node | int) -> fx.Node:
        return self._call(aten.view_copy.default, x, list(shape))

    def _once(self, operator: Any, *args: Any) -> fx.Node:
        if (operator, args) not in self._known:
            self._known[operator, args] = self._call(operator, *args)
        return self._known[operator, args]

    def _call(self, operator: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node: fx.Node = self._graph.call_function(operator, args, kwargs)
        node.meta.update(self.meta)
        return node
