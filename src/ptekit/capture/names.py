"""Names for nodes and graphs that stay the same from one export to the next."""

from __future__ import annotations

import hashlib
from collections import Counter

import torch
from torch import fx

from ptekit.binary import FORWARD
from ptekit.nodes import module_path, operator_name
from ptekit.plan import NodeRef


def node_refs(graph: fx.Graph, method: str = FORWARD) -> dict[NodeRef, fx.Node]:
    calls: dict[str, list[str]] = {}
    uses: Counter[tuple[str, int, str]] = Counter()
    refs = {}
    for node in graph.nodes:
        if node.op == "call_function":
            module, operator = module_path(node), operator_name(node)
            # Each call of a module has its own key in the stack.
            key = "/".join(node.meta.get("nn_module_stack", ())) if module else ""
            keys = calls.setdefault(module, [])
            if key not in keys:
                keys.append(key)
            call = keys.index(key)
            ordinal = uses[module, call, operator]
            refs[NodeRef(module=module, call=call, operator=operator, ordinal=ordinal, method=method)] = node
            uses[module, call, operator] += 1
    return refs


def fingerprint(*graphs: fx.Graph) -> str:
    """Digest the operators, their wiring, their modules and the shapes of the weights."""
    positions = {node: position for graph in graphs for position, node in enumerate(graph.nodes)}
    digest = hashlib.sha256()
    for node in positions:
        value = node.meta.get("val")
        weight = tuple(value.shape) if node.op == "get_attr" and isinstance(value, torch.Tensor) else None
        operator = operator_name(node) if node.op == "call_function" else node.op
        sources = [positions[source] for source in node.all_input_nodes]
        digest.update(repr((operator, module_path(node), sources, weight)).encode())
    return digest.hexdigest()[:16]
