"""The check must catch each kind of wrong file, and pass right ones."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CannotRunHere, Faulty, Function, captured, colour_classifier, mlp
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.precision import Precision
from ptekit.targets.xnnpack import Xnnpack
from ptekit.verify.compare import Trial, faults
from ptekit.verify.gates import Criteria, float_gate, simulation_gate
from ptekit.verify.hashing import with_large_ids


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong_after_the_example", "on a fresh input"),
        ("wrong_on_a_repeat", "called again"),
        ("wrong_at_size_1", r"shape \[1, 16\]"),
        ("wrong_at_size_64", r"shape \[64, 16\]"),
        ("wrong_at_inner_sizes", "on a fresh input"),
        ("flattened", r"float32\[32\], and the model's float32\[4, 8\]"),
        ("crashes", "crashed"),
    ],
)
def test_a_wrong_file_is_refused(fault, message):
    shapes = ({0: Dim("n", max=64)},)
    with pytest.raises(ptekit.CheckError, match=message) as caught:
        ptekit.export(nn.Linear(16, 8), (torch.randn(4, 16),), dynamic_shapes=shapes, target=Faulty(fault=fault))
    assert "No file was written" in str(caught.value)
    assert caught.value.check.failures


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_loud_channels_do_not_hide_a_quiet_one(precision):
    model = Function(lambda x, linear, gain: linear(x) * gain, linear=nn.Linear(4, 2), gain=torch.tensor([640, 0.5]))
    example = (torch.randn(50, 4),)
    ptekit.export(model, example, precision=precision)
    with pytest.raises(ptekit.CheckError, match="channel 1"):
        ptekit.export(model, example, precision=precision, target=Faulty(fault="last_channel_is_zero"))


def test_state_that_capture_froze_is_caught():
    class Recurrent(nn.Module):
        hidden = torch.zeros(4)

        def forward(self, x):
            self.hidden = torch.tanh(x + self.hidden)
            return self.hidden

    model = Recurrent()
    with pytest.raises(ptekit.PtekitError):
        ptekit.export(model, (torch.randn(4),))
    assert not model.hidden.any()


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: x.log() + x.sqrt(), torch.rand(40) + 0.01),
        (lambda x: x.softmax(-1), torch.full((5, 5), -math.inf).triu(1)),
        (lambda x: x.argmax(-1), torch.randn(6, 9)),
        (lambda x: x.pow(0.5), torch.tensor([-1.0, 4.0])),
        (lambda x: x.softmax(-1).sum(-1) - 1, torch.randn(200, 30)),
        (lambda x: torch.arange(10.0)[x], torch.tensor([0, 9, 3])),
        (lambda x: x * 2, torch.zeros(3)),
        (lambda x: x + 1, torch.tensor(2.0)),
    ],
)
def test_right_files_pass_whatever_their_domain_or_conditioning(function, example):
    assert ptekit.export(Function(function), (example,)).report.check.inputs_run >= 5


def test_half_precision_that_overflows_is_refused():
    model = nn.Linear(4, 4)
    with pytest.raises(ptekit.CheckError, match="Use -p fp32"):
        ptekit.export(model, (torch.randn(2, 4) * 1e6,), precision="fp16")


def test_a_later_check_of_a_calibrated_file_on_made_up_inputs_asks_for_data(tmp_path):
    module, example = mlp(), (9 * torch.randn(1, 16),)
    path = ptekit.export(module, example, precision="int8", data=list(torch.rand(16, 1, 16))).save(tmp_path)
    with pytest.raises(ptekit.CheckError, match="Pass --data"):
        ptekit.check(path, module, example)


@pytest.mark.parametrize(
    ("function", "is_hashed"),
    [
        (lambda x: (x % 7).float(), True),
        (lambda x: ((x[:2] * 31 ^ x[2:]).fmod(7), x != 0), True),
        (lambda x: x % 7 + x.sin(), False),
        (lambda x: (x % 7, x + 1), False),
        (lambda x: x > 0, False),
    ],
)
def test_only_ids_that_are_hashed_get_large_values(function, is_hashed):
    ids = with_large_ids(captured(Function(function), torch.arange(4)).graph)
    assert bool(ids and ids[0].min() > 2**53) == is_hashed


def test_no_check_says_not_run():
    program = ptekit.export(mlp(), (torch.randn(1, 16),), target=Faulty(fault="zeros"), check=False)
    assert program.report.evidence == "not run"
    assert not program.companions


def test_a_target_that_cannot_run_here_is_simulated_and_says_so():
    check = ptekit.export(mlp(), (torch.randn(1, 16),), target=CannotRunHere(), precision="int8-dynamic").report.check
    assert (check.evidence, check.latency) == ("simulated", None)
    assert 20 < check.outputs[0].sqnr_db < 60


def test_without_a_metric_the_gate_is_sqnr():
    options = {"args": (torch.randn(4, 16),), "precision": "int8-dynamic"}
    assert "Task accuracy was not measured" in str(ptekit.export(mlp(), **options).report)
    with pytest.raises(ptekit.CheckError, match="needs 80"):
        ptekit.export(mlp(), **options, min_sqnr=80)


def test_on_random_data_only_the_simulation_is_judged():
    options = {"args": (torch.randn(4, 16),), "precision": "int8", "data": "random"}
    assert "made up" in str(ptekit.export(mlp(), **options, min_sqnr=80).report)
    with pytest.raises(ptekit.CheckError, match="simulated quantized graph"):
        ptekit.export(mlp(), **options, target=Faulty(fault="zeros"))


def test_labels_give_the_metric_before_and_after(photos):
    check = ptekit.export(colour_classifier(), precision="int8", data=photos, check_samples=20).report.check
    (accuracy,) = check.accuracy
    assert (accuracy.metric, accuracy.samples, accuracy.before, accuracy.after) == ("top-1", 20, 100, 100)


def lossy_classifier():
    """One huge feature takes the whole int8 range, and rounds the three that matter to zero."""
    head = nn.Linear(4, 3, bias=False)
    head.weight.data = 9 * torch.eye(3, 4)
    classes = torch.arange(90) % 3
    features = torch.cat([torch.eye(3)[classes], torch.full((90, 1), 1e4)], dim=1)
    return ptekit.Model(head, (features[:1],), labels="abc"), features, classes


@pytest.mark.parametrize(("has_labels", "metric"), [(True, "top-1"), (False, "estimated top-1")])
def test_a_loss_over_the_budget_is_refused_unless_allowed(has_labels, metric):
    model, features, classes = lossy_classifier()
    data = [(features, classes) if has_labels else features]
    with pytest.raises(
        ptekit.CheckError, match=rf"loses 66.\d points of {metric} on your 90 samples(.|\n)*--max-drop 67"
    ):
        ptekit.export(model, precision="int8", data=data)
    assert ptekit.export(model, precision="int8", data=data, max_drop=67).report.check.accuracy[0].drop > 66


def test_too_few_samples_do_not_excuse_a_ruined_model():
    model, features, classes = lossy_classifier()
    with pytest.raises(ptekit.CheckError, match="needs 20"):
        ptekit.export(model, precision="int8", data=[(features[:2], classes[:2])])


def test_labels_that_the_model_cannot_predict_do_not_excuse_it():
    model, features, classes = lossy_classifier()
    with pytest.raises(ptekit.CheckError, match="needs 20"):
        ptekit.export(model, precision="int8", data=[(features, (classes + 1) % 3)])


def test_the_models_own_metric_is_used():
    def closeness(result, label):
        return float((result - label).abs().max() < 0.05)

    module, inputs = mlp(), torch.randn(40, 16)
    model = ptekit.Model(module, (inputs[:4],), metric=closeness)
    (accuracy,) = ptekit.export(model, precision="int8", data=[(inputs, module(inputs))]).report.check.accuracy
    assert (accuracy.metric, accuracy.samples, accuracy.before) == ("closeness", 40, 100)


@given(st.lists(st.integers(1, 6), max_size=4), st.integers(-20, 20), st.integers(0, 99))
def test_the_float_gate_depends_on_relative_error_alone(shape, exponent, seed):
    generator = torch.Generator().manual_seed(seed)
    expected = (torch.rand(shape, generator=generator) + 0.1) * 10.0**exponent

    def passes(actual):
        return not faults([Trial("x", (), (expected,), (actual,))], ["y"], float_gate(Precision.FP32, Criteria()))

    assert passes(expected * 1.001)
    assert not passes(expected * 1.01)
    for spoiler in (math.nan, math.inf):
        spoiled = expected.clone()
        spoiled.view(-1)[seed % expected.numel()] = spoiler
        assert not passes(spoiled)


class TestCheckingLater:
    @pytest.fixture
    def saved(self, tmp_path):
        model = ptekit.Model(mlp(), (torch.randn(2, 16),), dynamic_shapes=({0: Dim("n", max=8)},))
        return model, ptekit.export(model, precision="int8-dynamic").save(tmp_path / "a.b.pte")

    def test_golden_cases_need_no_model(self, saved):
        report = ptekit.check(saved[1])
        assert report.inputs_run > 5 and 20 < report.outputs[0].sqnr_db < 60
        with pytest.raises(ptekit.CheckError):
            ptekit.check(saved[1], min_sqnr=70)

    def test_a_changed_file_or_missing_cases_are_named(self, saved):
        model, path = saved
        path.write_bytes(ptekit.export(model).buffer)
        with pytest.raises(ptekit.PtekitError, match="another export"):
            ptekit.check(path)
        path.with_name("a.b.golden.safetensors").unlink()
        with pytest.raises(ptekit.PtekitError, match="no golden cases"):
            ptekit.check(path)

    def test_against_a_model(self, saved):
        model, path = saved
        assert ptekit.check(path, model, data=list(torch.randn(5, 3, 16))).inputs_run == 13
        with pytest.raises(ptekit.CheckError):
            ptekit.check(path, mlp())
        with pytest.raises(ptekit.PtekitError, match="--model"):
            ptekit.check(path, data="random")


def test_quantized_boxes_do_not_hide_scores_that_round_to_zero():
    def head(x, linear):
        y = linear(x).sigmoid()
        return torch.cat([y[:, :4] * 640, y[:, 4:]], -1)

    module, data = Function(head, linear=nn.Linear(8, 6)), list(torch.randn(10, 4, 8))
    sparing = ptekit.export(module, (data[0],), precision="int8", data=data).plan
    with pytest.raises(ptekit.CheckError, match="axis 1 of output, 2 of 6 channels are below 3 dB"):
        ptekit.export(module, (data[0],), data=data, plan=sparing.model_copy(update={"keep_float": ()}))


def test_half_precision_may_flip_an_argmax_between_near_ties():
    model = Function(lambda x, conv: conv(x).argmax(1), conv=nn.Conv2d(3, 200, 3))
    assert (
        20 < ptekit.export(model, (torch.randn(1, 3, 32, 32),), precision="fp16").report.check.outputs[0].sqnr_db < 40
    )


@pytest.mark.parametrize(("calls", "is_fault"), [(2, False), (3, True)])
def test_agreement_lets_a_token_stray_on_one_input_but_not_on_most(calls, is_fault):
    trials = []
    for call in range(5):
        expected = torch.randn(1, 400, 64)
        actual, tolerated = (expected + 0.05 * torch.randn_like(expected) for _ in range(2))
        actual[0, 7] += (call < calls) * 0.8 * torch.randn(64)
        trials.append(Trial("", (), (expected,), (actual,), (tolerated,)))
    assert any("channel 7 along axis 1" in x for x in faults(trials, ["y"], simulation_gate(Xnnpack()))) == is_fault
