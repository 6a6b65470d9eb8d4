"""Which CPU kernels the stock runtime has."""

from __future__ import annotations

from functools import cache

from torch import fx

from ptekit.nodes import operator_name
from ptekit.runtime import host
from ptekit.worker import shared_worker

# Lowering removes these, or turns them into other operators.
_LOWERED = ("aten::reshape", "aten::detach", "aten::lift_fresh")


@cache
def kernel_names() -> frozenset[str]:
    """With their overloads, as in `aten::add.out`."""
    return shared_worker().call("listing the runtime's kernels", host.kernel_names)


def has_kernel(node: fx.Node) -> bool:
    """Tell whether the runtime has some overload of the node's operator. A view runs as a copy."""
    name = operator_name(node)
    return name in _LOWERED or not _operators().isdisjoint((name, f"{name}_copy"))


@cache
def _operators() -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in kernel_names())
