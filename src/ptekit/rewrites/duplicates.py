"""Compute once what the graph computes several times, such as the mask that every layer derives again."""

from __future__ import annotations

from torch import fx

from ptekit.upstream.torch_internals import is_pure_aten


def merge_duplicates(module: fx.GraphModule) -> None:
    first: dict[tuple[object, str], fx.Node] = {}
    for node in list(module.graph.nodes):
        if not is_pure_aten(node):
            continue
        # By `repr`, because 1, 1.0 and True are equal as keys but promote differently.
        twin = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if twin is not node:
            node.replace_all_uses_with(twin, lambda user: user.op != "output")
