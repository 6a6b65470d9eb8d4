"""Remove operations that return their input: each would be a copy at run time, or a cut in the delegate."""

from __future__ import annotations

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ptekit.nodes import state_writes
from ptekit.rewrites.editing import depends_on_layout, value_of

aten = torch.ops.aten

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
# These leave the values alone whenever they leave the shape and dtype alone.
_VIEWS = (aten.alias, aten.detach, aten.expand, aten.reshape, aten.slice)
_COPIES = (aten.clone, aten.contiguous, aten.lift_fresh_copy, aten.to, aten._to_copy, aten.type_as)


def drop_no_ops(module: fx.GraphModule) -> None:
    if depends_on_layout(module):
        return
    # A copy of state, or of a view of it, holds the value from before the update.
    has_state = bool(state_writes(module.graph))
    removable = _VIEWS if has_state else (*_VIEWS, *_COPIES)
    for node in list(module.graph.nodes):
        kind = getattr(node.target, "overloadpacket", None)
        if kind not in removable and not (kind in _DROPOUTS and not (node.args[1] and node.args[2])):
            continue
        source = node.args[0]
        before, after = value_of(source), value_of(node)
        if before.dtype == after.dtype and statically_known_true(sym_eq(before.shape, after.shape)):
            # An output keeps its copy, so that it is never an input, a weight or another output.
            needs_copy = source.op != "call_function" or any(user.op == "output" for user in source.users)
            node.replace_all_uses_with(source, lambda user, keep=needs_copy: not keep or user.op != "output")
            if not node.users:
                module.graph.erase_node(node)  # Dropout counts as random, so it is never removed as dead code.
