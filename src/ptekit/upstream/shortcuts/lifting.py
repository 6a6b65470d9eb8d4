"""Make an exported program of a graph that is functional already, with no tracing."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.traceback import NodeSource
from torch.utils._pytree import tree_structure
from torch.utils._sympy.value_ranges import ValueRanges

from ptekit.lowering.listing import Listing, Reference
from ptekit.upstream.shortcuts.building import Builder
from ptekit.upstream.shortcuts.fakes import FakeCalls, fake_like


def lift(listing: Listing, calls: FakeCalls) -> ExportedProgram:
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, export=True)
    sizes, ranges = _symbols(listing, mode.shape_env)
    builder, nodes, specs, state = Builder(calls), {}, [], {}
    for weight in listing.weights:
        x = weight.tensor()
        state[weight.name] = nn.Parameter(x, requires_grad=False) if weight.is_parameter else x
        prefix, kind = ("p", InputKind.PARAMETER) if weight.is_parameter else ("b", InputKind.BUFFER)
        nodes[weight.name] = builder.placeholder(f"{prefix}_{weight.name}", {"val": fake_like(x, mode)})
        specs.append(InputSpec(kind, TensorArgument(nodes[weight.name].name), weight.name, persistent=True))

    def resolve(x: Any) -> Any:
        return nodes[x.name] if type(x) is Reference else x

    with mode, enable_python_dispatcher(), torch.no_grad():
        for position, own in enumerate(listing.inputs):
            shape = [sizes.get((position, axis), size) for axis, size in enumerate(own.shape)]
            nodes[own.name] = builder.placeholder(own.name, {"val": torch.empty(shape, dtype=own.dtype)})
            specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(nodes[own.name].name), None))
        for call in listing.calls:
            target = attrgetter(call.operator)(torch.ops) if isinstance(call.operator, str) else call.operator
            arguments = fx.node.map_aggregate((call.args, call.kwargs), resolve)
            node = nodes[call.name] = builder.call(target, *arguments, call.meta)
            if isinstance(node, fx.Node):  # Debug handles number the operations by this.
                node.meta.setdefault("from_node", [NodeSource(node)])
    outputs = [resolve(x) for x in listing.outputs]
    module = builder.module(outputs)
    signature = ExportGraphSignature(
        specs, [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(x.name), None) for x in outputs]
    )
    nesting = tree_structure(((0,) * len(listing.inputs), {})), tree_structure((0,) * len(outputs))
    entry = ModuleCallEntry("", ModuleCallSignature([], [], *nesting))
    return ExportedProgram(module, module.graph, signature, state, ranges, [entry])


def _symbols(listing: Listing, shapes: Any) -> tuple[dict[tuple[int, int], torch.SymInt], dict[Any, Any]]:
    """Give the size of each dynamic axis, by input and axis, and the range of each symbol."""
    by_name, ranges = {}, {}
    for axis in listing.axes:
        if axis.symbol not in by_name:
            hint = listing.inputs[axis.input].shape[axis.axis]
            symbol = shapes.create_symbol(hint, ConstantSource(axis.symbol), DimDynamic.DYNAMIC)
            shapes.constrain_symbol_range(symbol, axis.sizes[0], axis.sizes[-1])
            by_name[axis.symbol] = shapes.create_symintnode(symbol, hint=hint)
            ranges[symbol] = ValueRanges(axis.sizes[0], axis.sizes[-1])
    return {(axis.input, axis.axis): by_name[axis.symbol] for axis in listing.axes}, ranges
