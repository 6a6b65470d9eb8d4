"""From torch.export's program to a plain graph module that later stages can edit."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.graph import CodeGen

from ptekit.capture.flat import FIRST_STACK
from ptekit.errors import PtekitError
from ptekit.nodes import state_writes
from ptekit.upstream import torch_internals

aten = torch.ops.aten

_WRAPPER = "wrapped"


def unlift(
    program: ExportedProgram, shared_name: Callable[..., str | None] | None = None
) -> tuple[fx.GraphModule, tuple[str, ...]]:
    """Return the module, which shares only parameters with the user's, and the names of the buffers that it updates.

    Its only in-place operations are the `copy_` calls at its end that update those buffers. `shared_name` says, by
    its path, what other methods call a tensor that is state in any of them.
    """
    if any(torch_internals.may_mutate(node) for node in program.graph.nodes):
        program = program.run_decompositions({})
    if changed := list(program.graph_signature.parameters_to_mutate.values()):
        name = changed[0].removeprefix(f"{_WRAPPER}.")
        raise PtekitError(f"the model changes its parameter {name} as it runs. Keep such state in a buffer.")
    source = program.module(check_guards=False)
    graph, root = source.graph, nn.Module()
    graph.set_codegen(CodeGen())
    written, shared = set(program.graph_signature.buffers_to_mutate.values()), []
    for node in list(graph.nodes):
        _unwrap_module_paths(node)
        if node.op == "get_attr":
            path = node.target.removeprefix(f"{_WRAPPER}.")
            known = shared_name and shared_name(path, is_written=node.target in written)
            _adopt(root, known or node.name, operator.attrgetter(node.target)(source))
            node.target = known or node.name
            shared += [node] if known and node.users else []
        elif node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)  # It pins dtypes and strides, which rewrites may change.
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # Valid whatever the strides.
        elif node.target is aten.copy_.default:
            destination, value = node.args
            node.replace_all_uses_with(value)
            if destination.op == "placeholder":
                graph.erase_node(node)  # ExecuTorch would turn a write to an input into an extra output.
    (output,) = graph.find_nodes(op="output")
    output.args = (tuple(output.args[0]),)
    state = _as_state(graph, shared) if shared_name else _drop_unread_state(graph)
    return fx.GraphModule(root, graph).eval(), state


def _as_state(graph: fx.Graph, buffers: Sequence[fx.Node]) -> tuple[str, ...]:
    """A buffer that this method only reads is written onto itself, so that no later stage takes it for a constant."""
    written = state_writes(graph)
    with graph.inserting_before(graph.output_node()):
        for buffer in (x for x in buffers if x not in written):
            graph.call_function(aten.copy_.default, (buffer, buffer)).meta.update(buffer.meta)
    return tuple(str(buffer.target) for buffer in buffers)


def _drop_unread_state(graph: fx.Graph) -> tuple[str, ...]:
    """A buffer that no output depends on, such as a count of calls, is no state. Name the others."""
    writes = state_writes(graph)
    needed, pending = set(), [graph.output_node()]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += [*node.all_input_nodes, *([writes[node]] if node in writes else [])]
    for write in set(writes.values()) - needed:
        graph.erase_node(write)
    return tuple(buffer.target for buffer in writes if buffer in needed)


def _adopt(root: nn.Module, name: str, value: torch.Tensor | nn.Module) -> None:
    if isinstance(value, nn.Module):
        root.add_module(name, value)
    elif isinstance(value, nn.Parameter):
        root.register_parameter(name, nn.Parameter(value.detach().contiguous(), requires_grad=False))
    else:
        root.register_buffer(name, value.detach().clone(memory_format=torch.contiguous_format))


def _unwrap_module_paths(node: fx.Node) -> None:
    """Give paths as the user's model has them, for plans, reports and quantizers that filter by name."""
    if (first := node.meta.get("custom", {}).get(FIRST_STACK)) is not None:
        node.meta["custom"] = {key: value for key, value in node.meta["custom"].items() if key != FIRST_STACK}
        node.meta["nn_module_stack"] = first or node.meta.get("nn_module_stack")
    elif stack := node.meta.get("nn_module_stack"):
        inner = {key: (path.removeprefix(_WRAPPER).lstrip("."), kind) for key, (path, kind) in stack.items() if path}
        node.meta["nn_module_stack"] = inner or stack
