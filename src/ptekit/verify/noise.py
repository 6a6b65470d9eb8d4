"""Check a model that draws random numbers.

Its program draws only with `randn`. For the usual gates that is held at 1, in the graph and in a copy of the file.
The file itself is then called many times, and must scatter as the model does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ptekit.binary import Binary
from ptekit.formats.pte import with_operator_renamed
from ptekit.graph import Graph
from ptekit.isolation import Runner
from ptekit.rewrites import rewrite
from ptekit.upstream.torch_internals import is_random
from ptekit.verify.compare import Trial

aten = torch.ops.aten

DRAWS = 32
_SHUFFLES = 200
# How far past the 99th percentile of its shuffled values a statistic may lie. Chance all but never takes it there.
_MOST_EXCESS = 3.0


def draws_noise(graph: Graph) -> bool:
    return any(map(is_random, graph.module.graph.nodes))


def still_graph(graph: Graph) -> Graph:
    """For a graph that has been through `runtime_operators`."""
    if not draws_noise(graph):
        return graph
    graph = graph.fork()
    for node in graph.module.graph.find_nodes(op="call_function", target=aten.randn.default):
        node.target = aten.ones.default
    return graph.fork()


def still_reference(captured: Graph) -> Graph:
    return still_graph(rewrite(captured, ["runtime_operators"]))


def still_binary(binary: Binary) -> Binary:
    """The two kernels take the same arguments, so only a name changes."""
    return replace(binary, pte=with_operator_renamed(binary.pte, "aten::randn", "aten::ones"))


def scatter_faults(eager: Runner, run: Runner, still: Trial, outputs: Sequence[str]) -> Iterator[str]:
    """A permutation test of each element's mean and spread. `still` shows what error the gates have accepted."""
    theirs, ours = ([own(still.inputs) for _ in range(DRAWS)] for own in (eager, run))
    for index, output in enumerate(outputs):
        draws = [own[index] for own in (*theirs, *ours)]
        if len({x.shape for x in draws}) == 1 and draws[0].numel():
            accepted = (_values(still.expected[index]) - _values(still.actual[index])).square().mean()
            if _scatter_differs(torch.stack([_values(x) for x in draws]), float(accepted)):
                yield f"Over {DRAWS} calls, {output} does not scatter as the model's does."


def _values(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).flatten()[:4096].double().nan_to_num(0, 0, 0)


def _scatter_differs(draws: Tensor, accepted: float) -> bool:
    generator = torch.Generator().manual_seed(0)
    halves = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat_interleave(DRAWS) / DRAWS
    shuffled = torch.stack([halves[torch.randperm(2 * DRAWS, generator=generator)] for _ in range(_SHUFFLES)])
    deviations = (draws - draws.mean(0)).abs()
    # Each element counts alike, but none is held to more digits than the gates ask for.
    scale = (deviations.square().mean(0) + DRAWS * accepted + 1e-6 * draws.square().mean()).sqrt().clamp(min=1e-30)
    for values in (draws / scale, deviations / scale):
        by_chance = (shuffled @ values).square().mean(1).quantile(0.99)
        if (halves @ values).square().mean() > _MOST_EXCESS * by_chance + 1 / DRAWS:
            return True
    return False
