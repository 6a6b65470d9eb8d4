"""Write operators that the stock runtime lacks, or computes wrongly, with others that it has."""

from __future__ import annotations

from torch import fx

from ptekit.rewrites.editing import replace_with, value_of
from ptekit.rewrites.operators import arithmetic, pooling, scattering, sorting
from ptekit.upstream.torch_internals import named_arguments

# Each takes its operator's arguments by their names. It returns NotImplemented to leave the operator as it is.
_EQUIVALENTS = arithmetic.EQUIVALENTS | pooling.EQUIVALENTS | scattering.EQUIVALENTS | sorting.EQUIVALENTS


def runtime_operators(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if (function := _EQUIVALENTS.get(node.target)) and node.users:
            arguments = {"x" if name in ("self", "input") else name: x for name, x in named_arguments(node).items()}
            if value_of(node.args[0]).ndim:
                replace_with(node, function, arguments)
