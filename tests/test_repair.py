"""Faults that no rewrite knows are found and repaired."""

from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from support import Function, captured, on_stock_runtime, sqnr_db
from torch import nn

import ptekit
from ptekit.nodes import operator_name
from ptekit.targets.xnnpack import Xnnpack
from ptekit.verify.compare import Trial
from ptekit.verify.rounding import with_rounding_loss


class Unrewritten(Xnnpack):
    def rewrites(self, precision):
        return ()


@dataclass(frozen=True)
class ConfusedCompiler(Xnnpack):
    """Compiles a sigmoid as a tanh."""

    def lower(self, programs, options):
        from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
        from executorch.exir.dialects._ops import ops

        stock = XnnpackBackend.preprocess

        def preprocess(partition, specs):
            for node in partition.graph.nodes:
                node.target = ops.edge.aten.tanh.default if operator_name(node) == "aten::sigmoid" else node.target
            return stock(partition, specs)

        with patch.object(XnnpackBackend, "preprocess", preprocess):
            return super().lower(programs, options)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.gate(self.first(x).relu()) + x)


def test_an_injected_fault_is_found_recorded_and_replayed():
    module, x = Gated(), torch.randn(2, 16)
    program = ptekit.export(module, (x,), target=ConfusedCompiler())
    (kept,) = program.plan.keep_on_cpu
    assert (kept.module, kept.operator, kept.reason) == ("gate", "aten::sigmoid", "wrong result")
    assert kept.source.startswith("test_repair.py:") and "self.gate(self.first(x)" in " ".join(program.report.notes)
    assert __file__.encode() not in program.buffer
    torch.testing.assert_close(on_stock_runtime(program, x)[0], module(x))
    replayed = ptekit.export(
        module, (x,), target=ConfusedCompiler(), plan=ptekit.Plan.from_json(program.plan.to_json())
    )
    assert "Repair" not in replayed.report.seconds and replayed.plan == program.plan


@pytest.mark.parametrize(
    ("module", "x", "remedy", "operator"),
    [
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Softmax(-1)), torch.randn(1, 3, 6, 7), "keep_on_cpu", "aten::softmax"),
        (nn.Sequential(nn.Linear(4, 8), nn.ReLU6(), nn.ReLU()), 30 * torch.randn(4, 4), "keep_on_cpu", "aten::relu"),
        (nn.Sequential(nn.GroupNorm(1, 2), nn.Tanh()), torch.randn(1, 2, 200) + 2000, "decompose", "aten::group_norm"),
        (nn.PReLU(), torch.randn(2, 5), "keep_on_cpu", "aten::prelu"),
        (Function(lambda x: x.relu().cumprod(1) + 1), torch.rand(2, 5), "decompose", "aten::cumprod"),
    ],
)
def test_real_faults_are_repaired_with_the_rewrites_off(module, x, remedy, operator):
    program = ptekit.export(module, (x,), target=Unrewritten())
    assert [kept.operator for kept in getattr(program.plan, remedy)] == [operator]
    assert sqnr_db(module(x), on_stock_runtime(program, x)[0]) > 50


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x + 1) * 2


def test_what_cannot_be_repaired_is_named_with_its_line():
    with pytest.raises(
        ptekit.PtekitError, match=r"(?s)at fault is aten::_linalg_svd.*test_repair.py.*svdvals\(x \+ 1\)"
    ):
        ptekit.export(Spectrum(), (torch.randn(3, 3),))


def joined(x, boxes, scores):
    rows = torch.cat([boxes(x).sigmoid() * 500, scores(x).sigmoid()], 1).t()
    return rows[:8], rows[8:]


@pytest.mark.parametrize(
    ("function", "spared"),
    [
        (joined, "aten::cat"),
        (lambda x, boxes, scores: (boxes(x).softmax(1) + 1e-6).log(), "aten::log"),
        (lambda x, boxes, scores: (boxes(x) + torch.arange(8).gt(4) * -1e4).softmax(1), "aten::add"),
        (lambda x, boxes, scores: 1 / (boxes(x).sigmoid() ** 2 + 0.01), "aten::reciprocal"),
    ],
)
def test_quantization_spares_what_it_cannot_hold(function, spared):
    module, data = Function(function, boxes=nn.Linear(16, 8), scores=nn.Linear(16, 8)), list(torch.randn(16, 4, 16))
    program = ptekit.export(module, (data[0],), precision="int8", data=data)
    kept = {own.operator for own in program.plan.keep_float}
    assert spared in kept and "aten::linear" not in kept and min(x.sqnr_db for x in program.report.check.outputs) > 25


def test_an_operator_that_means_something_else_in_float64_excuses_nothing():
    bag = nn.EmbeddingBag(10, 3, include_last_offset=True)
    inputs = torch.arange(8), torch.tensor([0, 4])
    exact = nn.functional.embedding_bag(inputs[0], bag.weight.double(), inputs[1], include_last_offset=True)
    with torch.no_grad():
        assert sqnr_db(exact, bag(*inputs)) < 10
        trial = Trial("", inputs, (bag(*inputs),), (exact.float(),))
        (measured,) = with_rounding_loss([trial], captured(bag, *inputs).graph)
    assert torch.equal(measured.tolerated[0], trial.expected[0])
    assert ptekit.export(bag, inputs).report.check.outputs[0].sqnr_db > 100


def test_ties_are_no_fault():
    module = Function(lambda x: (x.argmax(1), *x.topk(20), *x.sort(descending=True)))
    assert ptekit.export(module, (torch.randint(0, 3, (4, 300)).float(),)).report.check.passed
