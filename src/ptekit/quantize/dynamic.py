"""Roundings whose range is found at run time."""

from __future__ import annotations

from torch import fx

from ptekit.nodes import is_dequantize, operator_name


def dynamic_source(node: fx.Node) -> fx.Node | None:
    """Give the float tensor that this conversion restores, if its range is found at run time."""
    is_dynamic = is_dequantize(node) and isinstance(scale := node.args[1], fx.Node) and scale.op == "call_function"
    return node.all_input_nodes[0].all_input_nodes[0] if is_dynamic else None


def round_for_each_convolution(graph: fx.Graph) -> None:
    """XNNPACK gets the second of two convolutions that share one such rounding wrong. Linear layers may share it."""
    for node, source in [(x, own) for x in graph.nodes if (own := dynamic_source(x))]:
        for user in [x for x in node.users if operator_name(x).startswith("aten::conv")]:
            if len(node.users) > 1:
                with graph.inserting_before(user):
                    user.replace_input_with(node, _copied(node, {source: source}))


def _copied(node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    if node not in copies:
        inputs = {x: _copied(x, copies) for x in node.all_input_nodes}
        copies[node] = node.graph.node_copy(node, inputs.__getitem__)
    return copies[node]
