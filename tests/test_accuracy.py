"""Quantization that keeps its accuracy: ranges, biases, embeddings, and the search for what to widen."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Function, captured, on, on_stock_runtime, sqnr_db, without_repair
from torch import nn
from torch.nn import functional as F

import ptekit
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.quantize import quantize
from ptekit.quantize.equalization import equalize
from ptekit.quantize.histogram import Histogram
from ptekit.quantize.survey import Survey
from ptekit.repair.objective import smooth_drop
from ptekit.repair.widening import Widener
from ptekit.selection import Operations
from ptekit.targets.neuropilot import Neuropilot
from ptekit.targets.xnnpack import Xnnpack


def rounded(x, low, high):
    step = (high - low) / 255
    zero = round(low / step)
    return (x / step).round().clamp(zero, zero + 255) * step


def histogram_through(function, x):
    (gradient,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x)
    (histogram := Histogram()).add(x.detach(), gradient)
    return histogram


@given(
    function=st.sampled_from([F.hardswish, F.silu, F.relu6, torch.tanh, torch.sigmoid, lambda x: 2 * x]),
    scale=st.sampled_from([0.01, 1, 30]),
    seed=st.integers(0, 99),
)
def test_the_chosen_range_loses_no_more_than_the_extremes_and_about_what_is_estimated(function, scale, seed):
    x = scale * torch.randn(20_000, generator=torch.Generator().manual_seed(seed)) ** 3
    histogram = histogram_through(function, x.clone())
    low, high = histogram.best_range(256, is_symmetric=False)
    chosen, widest = (
        (function(rounded(x, *own)) - function(x)).square().sum() for own in ((low, high), map(float, x.aminmax()))
    )
    assert chosen <= 1.3 * widest
    assert 0.05 < histogram.noise(low, high, (high - low) / 255) / chosen < 20


def test_no_range_is_spent_on_what_an_activation_ignores():
    x = torch.cat([torch.randn(9000), -500 * torch.rand(1000)])
    low, high = histogram_through(F.hardswish, x).best_range(256, is_symmetric=False)
    assert -5 < low <= -2.5 and high > 3


@torch.no_grad()
def test_a_bias_cancels_the_shift_of_rounded_weights():
    layer, data = nn.Linear(64, 8), [(x,) for x in 50 + torch.randn(20, 16, 64)]
    layer.weight -= layer.weight.mean(1, keepdim=True)
    graph = captured(layer, *data[0]).graph
    Operations({"forward": graph})

    def shift(survey):
        module = quantize(graph, Xnnpack(), Precision.INT8, data, survey=survey).graph.module
        return torch.cat([module(x)[0] - layer(x) for (x,) in data]).mean(0).abs().mean()

    assert shift(Survey(graph, data, is_classifier=False)) < shift(None) / 4


@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
def test_an_embedding_table_is_stored_in_eight_bits(precision):
    module, data = nn.Sequential(nn.Embedding(4000, 32), nn.Linear(32, 8)), list(torch.randint(0, 4000, (9, 2, 6)))
    program = ptekit.export(module, (data[0],), precision=precision, data=data)
    assert len(program.buffer) < 0.35 * module[0].weight.nbytes
    assert sqnr_db(module(data[1]), on_stock_runtime(program, data[1])[0]) > 30


def test_odd_but_ordinary_requests():
    with torch.inference_mode():
        x = torch.randn(4, 3)
    module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))
    with torch.inference_mode():
        report = ptekit.export(module, (x,), precision="int8", data=[x]).report
    assert "All the data also set the ranges" in " ".join(report.check.notes)
    assert ptekit.export(module.double(), (x.double(),), precision="auto").report.precision == "fp32"
    assert len(ptekit.export(nn.Embedding(1024, 64), (torch.arange(5),), precision="auto").buffer) < 90_000


def test_a_table_that_eight_bits_ruin_stays_in_float():
    module = Function(
        lambda ids, table, head: head(table(ids)[:, 1:]), table=nn.Embedding(4000, 17), head=nn.Linear(16, 8)
    )
    module.table.weight.data[:, 0] = 500
    (kept,) = ptekit.export(module, (torch.randint(0, 4000, (9,)),), precision="int8-dynamic").plan.keep_float
    assert (kept.module, kept.reason) == ("table", "accuracy")


class Outlier(nn.Module):
    """One channel between `first` and `second` is a thousand times the others, which all matter as much."""

    def __init__(self, activation=lambda x: F.max_pool2d(x.relu(), 2, 1)):
        super().__init__()
        self.activation = activation
        self.stem, self.tail = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 32, 3)
        self.first, self.second = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, groups=16)
        with torch.no_grad():
            self.first.weight[0] *= 1000
            self.first.bias[0] = self.first.weight[0].abs().sum() / 2
            self.second.weight[0] /= 1000

    def forward(self, x):
        return self.tail(self.second(self.activation(self.first(self.stem(x).relu()))))


@pytest.fixture
def pictures():
    return list(torch.randn(12, 1, 3, 8, 8))


@pytest.mark.parametrize(
    "target", on("xnnpack", "qnn:SM8650", "neuropilot:mt6991", "neutron:imxrt700", "ethos-u:u55-128", "openvino")
)
def test_the_search_widens_the_layers_at_fault_and_no_others(target, pictures):
    options = {"target": target, "precision": "int8", "data": pictures, "dry_run": True}
    report = ptekit.export(module := Outlier(), (pictures[0],), **options).report
    moved = {kept.module for kept in (*report.plan.widen, *report.plan.keep_float)}
    at_fault = "second" if target == "openvino" else "first"  # There a layer rounds its input, and not its output.
    assert report.check.passed and at_fault in moved and "tail" not in moved
    assert bool(report.plan.widen) != target.startswith(("neutron", "openvino"))
    assert "For accuracy" in " ".join(report.notes)
    if target == "xnnpack":
        narrow = report.plan.model_copy(update={"widen": (), "keep_float": ()})
        assert not ptekit.export(module, (pictures[0],), plan=narrow, **options).report.check.passed


def test_channels_before_a_depthwise_layer_are_equalized_with_no_change_in_float(pictures):
    module = Outlier(F.relu)
    graph = equalize(captured(module, pictures[0]).graph, [(x,) for x in pictures])
    assert torch.equal(graph.module(pictures[1])[0], module(pictures[1]))
    report = ptekit.export(module, (pictures[0],), precision="int8", data=pictures).report
    assert not (report.plan.widen or report.plan.keep_float) and report.check.outputs[0].sqnr_db > 28


@torch.no_grad()
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_outliers_after_a_norm_move_into_the_linear_layers_with_no_change_in_float(norm):
    module = Function(
        lambda x, norm, a, b: a(y := norm(x)) * b(y), norm=norm(32), a=nn.Linear(32, 8), b=nn.Linear(32, 8)
    )
    module.norm.weight[3] = 200
    module.a.weight[:, 3] /= 200
    module.b.weight[:, 3] /= 200
    data = list(torch.randn(12, 20, 32))
    graph = equalize(captured(module, data[0]).graph, [(x,) for x in data])
    assert torch.equal(graph.module(data[1])[0], module(data[1]))
    report = ptekit.export(module, (data[0],), precision="int8", data=data).report
    assert not (report.plan.widen or report.plan.keep_float) and report.check.outputs[0].sqnr_db > 25


@pytest.mark.parametrize("factor", [torch.arange(32) < 30, torch.full((32,), 9), torch.rand(32)])
def test_smoothing_changes_no_result_whatever_a_factors_type(factor):
    module = Function(lambda x, factor, layer: layer(x * factor), factor=factor, layer=nn.Linear(32, 8))
    x = torch.randn(8, 32) * torch.logspace(0, 2, 32)
    assert torch.equal(equalize(captured(module, x).graph, [(x,)]).module(x)[0], module(x))


def test_sqnr_is_judged_on_samples_that_set_no_range(monkeypatch):
    monkeypatch.setattr("ptekit.data.sampling._shuffled", list)
    module, data = nn.Linear(64, 64), list(torch.randn(64, 16, 64))
    data[0] = data[0] * 5
    plan = ptekit.export(module, (data[1],), precision="int8", data=data[1:]).plan
    program = ptekit.export(module, (data[1],), plan=plan, data=data, min_sqnr=0)
    unseen = torch.cat([module(x) for x in data[:16]]), torch.cat([on_stock_runtime(program, x)[0] for x in data[:16]])
    assert program.report.check.outputs[0].sqnr_db == pytest.approx(sqnr_db(*unseen), abs=0.1)
    assert sqnr_db(module(data[40]), on_stock_runtime(program, data[40])[0]) > sqnr_db(*unseen) + 10


def test_a_dear_move_that_proves_needless_is_taken_back(pictures, monkeypatch):
    cut = Widener._cut
    monkeypatch.setattr(Widener, "_cut", lambda self, plan, prices, _, permits: cut(self, plan, prices, 1e9, permits))

    def widened(most_undone):
        monkeypatch.setattr("ptekit.repair.widening._MOST_UNDONE", most_undone)
        torch.manual_seed(0)
        plan = ptekit.export(Outlier(), (pictures[0],), precision="int8", data=pictures).plan
        return 2 * len(plan.keep_float) + len(plan.widen)

    assert widened(4) < widened(0)


@torch.no_grad()
@pytest.mark.parametrize("layer", [nn.Linear(12, 8), nn.Conv2d(4, 8, 3, 2, 1), nn.Conv2d(4, 16, 3, groups=4)])
def test_four_bit_weights_make_up_for_each_others_errors(layer):
    data = [(x,) for x in torch.randn(24, 2, 4, 12, 12).cumsum(-1).cumsum(-2)]
    graph, target = captured(layer, *data[0]).graph, Neuropilot("mt6991")
    Operations({"forward": graph})

    def quality(weight_bits):
        survey = Survey(graph, data[1:], is_classifier=False, weight_bits=weight_bits)
        module = quantize(graph, target, Precision.A16W4, data, survey=survey).graph.module
        return sqnr_db(layer(*data[0]), module(*data[0])[0])

    assert quality(4) > quality(None) + 2


def test_a_plan_replays_to_the_same_bytes_with_no_search(pictures):
    found = ptekit.export(module := Outlier(), (pictures[0],), precision="int8", data=pictures)
    again = ptekit.export(module, (pictures[0],), plan=ptekit.Plan.from_json(found.plan.to_json()), data=pictures)
    assert "Search" in found.report.seconds and "Search" not in again.report.seconds
    assert again.buffer == found.buffer


def test_an_interrupted_search_leaves_the_module_as_it_was(pictures):
    class Impatient(Progress):
        def show(self, status):
            if status.startswith("Search: plan 2"):
                raise KeyboardInterrupt

    module = Outlier()
    before = {name: x.clone() for name, x in module.state_dict().items()}
    with pytest.raises(KeyboardInterrupt):
        ptekit.export(module, (pictures[0],), precision="int8", data=pictures, progress=Impatient())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(x.grad is None for x in module.parameters())


def test_a_gate_out_of_reach_is_refused_with_the_best_result_and_the_layers_to_blame(pictures):
    with pytest.raises(ptekit.CheckError, match=r"(?s)reaches \d+.* dB, and needs 70.*best.*comes from .*(stem|tail)"):
        ptekit.export(Outlier(), (pictures[0],), precision="int8", data=pictures, min_sqnr=70)


def test_a_quiet_part_of_a_wide_tensor_survives():
    def head(x, linear):
        return (linear(x).sigmoid() * torch.tensor([640.0] * 4 + [1] * 12)).split([4, 12], 1)

    module, data = Function(head, linear=nn.Linear(16, 16)), list(torch.randn(8, 16, 16))
    program = ptekit.export(module, (data[0],), precision="int8", data=data)
    assert sqnr_db(module(data[1])[1], on_stock_runtime(program, data[1])[1]) > 25


def test_the_search_follows_the_users_metric_and_confirms_on_other_samples():
    def closeness(result, label):
        return float(1 - (result - label).abs().mean() / label.abs().mean())

    module, inputs = Outlier(), torch.randn(170, 1, 3, 8, 8)
    data = [(x, module(x).detach()) for x in inputs]
    model = ptekit.Model(module, (inputs[0],), metric=closeness)
    report = ptekit.export(model, precision="int8", data=data, max_drop=8).report
    (accuracy,) = report.check.accuracy
    assert report.plan.widen and (accuracy.metric, accuracy.unseen.samples) == ("closeness", 42)
    assert accuracy.unseen.drop < 8 and "42 not tuned on" in str(report)


def test_the_smooth_estimate_tracks_a_calibrated_models_loss():
    scores = 3 * torch.randn(200_000, 10)
    labels = torch.multinomial(scores.softmax(1), 1)[:, 0]
    for spread in (0.3, 0.6):
        noisy = scores + spread * torch.randn_like(scores)
        lost = 100 * float(((scores.argmax(1) == labels).float() - (noisy.argmax(1) == labels).float()).mean())
        assert 0.9 * lost < smooth_drop(scores, noisy) < 1.6 * lost


@pytest.mark.parametrize(
    ("module", "shape", "options", "chosen"),
    [
        (nn.Linear(16, 16), (4, 16), {}, "int8-dynamic"),
        (nn.Conv2d(3, 8, 3), (1, 3, 8, 8), {"data": list(torch.randn(9, 1, 3, 8, 8))}, "int8"),
        (nn.Linear(16, 16), (4, 16), {"min_sqnr": 70}, "fp32"),
        (nn.Tanh(), (4, 16), {"data": list(torch.randn(9, 4, 16))}, "fp32"),
    ],
)
def test_auto_takes_the_fastest_precision_that_passes(module, shape, options, chosen):
    report = ptekit.export(module, (torch.randn(shape),), precision="auto", **options).report
    assert report.precision == report.plan.precision == chosen
    assert any("tried first" in note for note in report.notes) == ("min_sqnr" in options)


def test_convolutions_that_read_one_tensor_each_round_it_as_stock_still_does_not(monkeypatch):
    layers = {"stem": nn.Conv2d(3, 8, 3), "a": nn.Conv2d(8, 8, 1), "b": nn.Conv2d(8, 8, 1, stride=2)}
    model = Function(lambda x, stem, a, b: (a(y := stem(x).sigmoid()).tanh(), b(y).tanh()), **layers)
    options = {"precision": "int8-dynamic", "dry_run": True}
    with without_repair():
        report = ptekit.export(model, (x := torch.randn(1, 3, 12, 12),), **options).report
        assert report.check.passed and report.delegation.partitions == 1
        monkeypatch.setattr("ptekit.quantize.round_for_each_convolution", lambda graph: None)
        stock = ptekit.export(model, (x,), **options).report
    assert not stock.check.passed or stock.delegation.partitions > 1
