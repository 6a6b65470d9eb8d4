"""What stays on the CPU: on request, or because the compiler fails on it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import AllergicCompiler, Function, captured, convnet, mlp, on, reasons
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.lowering.bisection import MOST_FOUND_SINGLY, find_faults
from ptekit.rewrites import rewrite
from ptekit.selection import Operations
from ptekit.targets.xnnpack import Xnnpack

REQUESTED = "kept there on request"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(8, 8, 1), nn.Hardswish()) for _ in range(2))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


def select(*patterns, model=None):
    graph = captured(model or Net(), torch.randn(1, 3, 8, 8)).graph
    rewritten = rewrite(graph, Xnnpack().rewrites("fp32"))
    return [ref.module for ref in Operations({"forward": rewritten}).matching(patterns, [graph])]


@pytest.mark.parametrize(
    ("pattern", "modules"),
    [
        ("aten::convolution", ["stem.0", "blocks.0.0", "blocks.1.0"]),
        ("torch.ops.aten.conv2d.default", ["stem.0", "blocks.0.0", "blocks.1.0"]),
        ("aten::linear", ["head"]),
        ("aten.addmm.default", ["head"]),
        ("aten::relu_", ["stem.2"]),
        ("aten::hard*", ["blocks.0.1", "blocks.1.1"]),
        ("blocks.1", ["blocks.1.0", "blocks.1.1"]),
        ("blocks.*.0", ["blocks.0.0", "blocks.1.0"]),
    ],
)
def test_patterns(pattern, modules):
    assert select(pattern) == modules


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("aten::lineer", "Nearest: aten::linear"),
        ("block", "Nearest: blocks"),
        ("aten::mul", "matches no operator"),
        ("stem.1", "folded into another layer"),
        ("aten::batch_norm", "folded into another layer"),
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error(pattern, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        select("head", pattern)


def test_operators_are_matched_beside_ones_whose_sizes_depend_on_the_data():
    model = Function(lambda x, act: act(x[x > 0]) + x.nonzero().sum() + torch.arange(x.shape[0]).sum(), act=nn.ReLU())
    assert select("aten::relu", model=model) == ["act"]


def test_an_exported_program_keeps_its_module_paths():
    program = torch.export.export(Net().eval(), (torch.randn(1, 3, 8, 8),))
    assert select("blocks.*.0", model=program.module()) == ["blocks.0.0", "blocks.1.0"]


@pytest.mark.parametrize("target", on("xnnpack", "qnn:SM8650", "neutron:imxrt700", "ethos-u:u55-128", "openvino"))
def test_kept_operations_run_on_the_cpu_in_float_and_the_plan_replays(target):
    model, data = Net(), list(torch.randn(8, 1, 3, 8, 8))
    options = {"precision": "int8", "data": data, "dry_run": True}
    report = ptekit.export(
        model, (data[0],), target=target, keep_on_cpu=["aten::linear", "blocks.1.0"], **options
    ).report
    kept = {(op.operator, op.first_in) for op in report.delegation.on_cpu if op.reason == REQUESTED}
    assert ("aten::convolution", "blocks.1.0") in kept and {place for _, place in kept} == {"blocks.1.0", "head"}
    assert "quantized_decomposed::dequantize_per_channel" not in reasons(report)
    assert report.check.passed and not any("most of the work" in note for note in report.notes)
    assert ptekit.export(model, (data[0],), plan=report.plan, **options).report.delegation == report.delegation


@pytest.mark.parametrize("target", on("xnnpack", "qnn:SM8650"))
def test_a_kept_activation_leaves_its_layer_in_the_delegate(target):
    report = ptekit.export(mlp(), (torch.randn(2, 16),), target=target, keep_on_cpu="aten::relu").report
    assert reasons(report) == {"aten::relu": REQUESTED}


def test_any_kind_of_operation_can_be_kept_in_a_quantized_model():
    odd = nn.Sequential(
        Function(lambda x: (x * 2 + 1).max(1, keepdim=True).values.expand(x.shape)), nn.AdaptiveAvgPool2d(1)
    )
    model, data = nn.Sequential(nn.Conv2d(3, 4, 1), odd, nn.Conv2d(4, 4, 1)), list(torch.randn(8, 1, 3, 4, 4))
    report = ptekit.export(model, (data[0],), precision="int8", data=data, keep_on_cpu="1").report
    assert {"aten::mul", "aten::add", "aten::max", "aten::mean"} <= reasons(report).keys()


def test_most_of_the_work_on_the_cpu_is_warned_of():
    shapes = ({0: Dim("n", max=4)},)
    report = ptekit.export(convnet(), (torch.randn(2, 3, 8, 8),), dynamic_shapes=shapes, keep_on_cpu="0").report
    assert report.delegation.share > 0.5 and "most of the work" in str(report)


def test_a_crash_is_bisected_and_recorded():
    model = Function(lambda x, a, b: b(a(x).sigmoid()), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    program = ptekit.export(model, (torch.randn(2, 4),), target=AllergicCompiler())
    assert [(kept.operator, kept.reason) for kept in program.plan.keep_on_cpu] == [("aten::sigmoid", "compiler fault")]
    assert reasons(program.report) == {"aten::sigmoid": "the vendor's compiler fails on it"}
    assert "crashed (Abort" in program.report.notes[0]


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=200), st.data())
def test_bisection_finds_just_the_faults_in_few_compiles(kinds, data):
    faults = data.draw(st.frozensets(st.integers(0, len(kinds) - 1), min_size=1, max_size=MOST_FOUND_SINGLY - 1))
    trials = []
    assert find_faults(dict(enumerate(kinds)), lambda kept: trials.append(kept) or kept >= faults) == faults
    assert len(trials) <= 2 + len(faults) * (math.log2(len(kinds)) + 4)


def test_bisection_takes_a_large_family_whole_and_gives_up_on_a_broken_compiler():
    kinds, trials = dict(enumerate("ab" * 100)), []
    family = frozenset(range(1, 200, 2))
    assert find_faults(kinds, lambda kept: trials.append(kept) or kept >= family) == family and len(trials) < 70
    assert find_faults(kinds, lambda kept: False) == frozenset()


def test_bisection_parts_two_operations_that_fail_only_together():
    assert len(find_faults(dict(enumerate("abcabc")), lambda kept: bool(kept & {1, 4}))) == 1
