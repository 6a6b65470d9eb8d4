"""Everyday Python in a model: it is captured as eager runs it, or refused with its line and the change to make."""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Function, captured, on_stock_runtime, without_repair
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import ptekit
from ptekit.capture import capture
from ptekit.nodes import operator_name
from ptekit.targets.portable import Portable
from ptekit.tensors import tensors_in


@torch.no_grad()
def assert_right(module, shapes, example, *others, **options):
    program = ptekit.export(module, (torch.randn(example),), shapes=shapes, **options)
    for x in map(torch.randn, others):
        torch.testing.assert_close(on_stock_runtime(program, x), list(tensors_in(module.eval()(x))))
    return program


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.pair = nn.LSTMCell(4, 4), (torch.ones(1, 4), torch.zeros(1, 4))
        self.register_buffer("buffer", torch.ones(1, 4))
        self.plain, self.total, self.calls = torch.ones(1, 4), torch.ones(1, 4), 3

    def forward(self, x):
        before = self.buffer, self.plain
        self.pair = self.cell(x, self.pair)
        self.buffer, self.plain = (self.buffer + x).tanh(), self.plain / 2 + self.pair[0]
        self.total += x
        self.calls += 1
        return *before, self.buffer, self.total / self.calls


def test_state_in_buffers_attributes_tuples_and_counters():
    module = nn.Sequential(Stateful())
    loaded = ptekit.load(ptekit.export(module, (torch.randn(1, 4),)))
    assert (list(dict(module.named_buffers())), module[0].calls) == (["0.buffer"], 3)
    for x in torch.randn(3, 1, 4):
        torch.testing.assert_close(loaded(x), module(x))


class Bookkeeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls, self.width, self.last = nn.utils.spectral_norm(nn.Linear(4, 4)), 0, 0, torch.ones(2, 4)

    def forward(self, x):
        self.calls, self.width, self.last = self.calls + 1, x.shape[1], self.layer(x)
        return self.last.reshape(self.width, -1)


def test_what_no_output_depends_on_is_no_state():
    assert captured(Bookkeeping(), torch.randn(2, 4)).graph.state == ()


class WarmingUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return 2 * x if self.calls > 100 else x


class Lazy(nn.Module):
    hidden = None

    def forward(self, x):
        self.hidden = x + 0 if self.hidden is None else self.hidden + x
        return self.hidden


class Keeping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.seen, self.slots, self.place, self.time = function, [], torch.zeros(3, 4), 0, 0
        self.helpers, self.array = [SimpleNamespace(total=torch.zeros(4))], np.zeros(1)

    def forward(self, x):
        return self.function(self, x)


def test_a_ring_buffer_a_clock_and_a_log():
    def step(own, x):
        own.slots[own.place] = x
        own.place, own.time = (own.place + 1) % 3, own.time + 0.5
        own.seen.append(x)
        return own.slots[own.place] * own.time

    module = Keeping(step)
    loaded = ptekit.load(program := ptekit.export(module, (torch.randn(4),)))
    assert "changes seen.0" in " ".join(program.report.notes)
    for x in torch.randn(5, 4):
        torch.testing.assert_close(loaded(x), module(x))


def test_a_refusal_leaves_helpers_and_arrays_as_they_were():
    def step(own, x):
        own.helpers[0].total = own.helpers[0].total + x
        own.array += 1
        return own.helpers[0].total

    with pytest.raises(ptekit.PtekitError, match=r"changes helpers\.0\.total"):
        ptekit.export(module := Keeping(step), (torch.randn(4),))
    assert not module.helpers[0].total.any() and not module.array.any()


def caught(x):
    try:
        if x.max() > 5:
            raise ValueError
    except ValueError:
        x = x / 255
    return x + 1


def by_steps(x):
    return sum(x[step] * step for step in range(x.shape[0]))


def packed(x):
    return nn.utils.rnn.pack_padded_sequence(x, x[0].long().abs() * 0 + 1).data


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Function(by_steps), r"into a constant, at .*test_capture.py.*range\(x.shape\[0\]\).*fixed size"),
        (Function(lambda x: x + 1 if x.sum() > 0 else x), r"on a tensor's values, at .*test_capture.py.*torch.where"),
        (Function(lambda x: x * 2 if x.shape[0] % 23 else x), r"another path .*\[23, 4\], at .*test_capture.py.*% 23"),
        (Function(lambda x: x - x.mean(0) if x.shape[0] > 1 else x), r"another path .*\[1, 4\], at .*> 1.*Narrow"),
        (Function(lambda x: x.squeeze().softmax(0)), r"squeeze drops a dynamic axis.*support.py.*squeeze\(-1\)"),
        (Function(packed), r"packed sequence .* at .*test_capture.py.*gather each row"),
        (Function(lambda x: (x * 2 if x.shape[0] % 8 else x) + torch.randn_like(x) / 99), r"another path .*\[8, 4\]"),
        (Function(lambda x: x.clamp(-9, 9) if x.shape[0] == 13 else x + 0), r"another path .*\[13, 4\]"),
        (Function(lambda x: x * 2 if x.shape[0] > 20 else x), r"takes only 1..20.*tests the size at .*> 20"),
        (Function(caught), r"on a tensor's values, at .*x.max\(\) > 5"),
        (Function(lambda x: x * random.random()), "random numbers from Python"),
        (Keeping(lambda own, x: own.seen.append(x) or x * (len(own.seen) < 30)), "call 30 .* changes seen.0"),
        (WarmingUp(), r"values, at .*self.calls > 100.*calls changes with each call"),
    ],
)
def test_a_refusal_has_the_line_and_the_change(module, message):
    with pytest.raises(ptekit.PtekitError, match=f"(?s){message}"):
        ptekit.export(module, (torch.randn(3, 4),), shapes="1..40x4")


def test_state_that_starts_as_none_is_refused_with_its_line():
    with pytest.raises(ptekit.PtekitError, match=r"(?s)changes hidden as it runs, at .*test_capture.py.*in __init__"):
        ptekit.export(Lazy(), (torch.randn(3),))


def test_a_branch_on_size_whose_paths_agree_is_no_fault():
    module = Function(lambda x: x.softmax(0) if x.shape[0] > 1 else torch.ones_like(x))
    assert_right(module, "1..9x4", (3, 4), (1, 4))


class Assuming(Portable):
    """Lowers an absolute value as its input, on the ground that a dynamic size is no multiple of 29."""

    def lower(self, programs, options):
        program = programs["forward"]
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
            assert program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0] % 29 != 0
            node.target = torch.ops.aten.clone.default
        program.graph_module.recompile()
        return super().lower(programs, options)


def test_the_check_tries_the_sizes_that_lowering_assumed_away():
    module = Function(lambda x: x * (torch.full((1,), x.shape[0]).fmod(29) - 0.5).abs())
    with without_repair(), pytest.raises(ptekit.CheckError, match=r"shape \[29, 2\]"):
        ptekit.export(module, (torch.randn(3, 2),), shapes="2..40x2", target=Assuming())


def test_python_arithmetic_on_a_dynamic_size():
    def arithmetic(x):
        size = len(x)
        assert isinstance(x.ndim, int)
        factor = math.log(size + 1, 3) * math.exp(-size / 10) / np.sqrt(size) / float(size) / size**2
        padded = F.pad(x, (0, 0, 0, math.ceil(size / 4) * 4 - size))
        ends = x[: int(size * 0.5)], x[: math.floor(size / 1.5)], x.clamp(max=size**0.5 - 2)
        return x * factor, padded, *ends, torch.linspace(-1, 2, size)

    assert_right(Function(arithmetic), "4..20x3", (6, 3), (4, 3), (9, 3), (20, 3))
    assert "len" not in globals()


def test_remainders_slices_and_pooling_of_a_dynamic_size():
    def sized(x):
        padded = F.pad(x, (0, 0, 0, -x.shape[0] % 8))
        return padded, x.roll(5, 0), x[:12] + 1, x[-8:].mean(0), x[: round(len(x) / 2)], F.max_pool1d(x.t(), 2)

    assert_right(Function(sized), "4..20x3", (10, 3), (4, 3), (5, 3), (7, 3), (16, 3), (19, 3))


def test_a_size_that_depends_on_values_is_squeezed_too():
    program = ptekit.export(Function(lambda x: (x > 0).nonzero().squeeze() * 2), (torch.ones(3),))
    assert torch.equal(on_stock_runtime(program, torch.tensor([0.0, 1, 0]))[0], torch.tensor(2))


def test_recurrent_layers_of_fixed_length_and_beside_quantized_ones():
    assert_right(nn.LSTM(3, 4), (), (2, 2, 3), (2, 2, 3))
    module = Function(lambda x, gru, head: head(gru(x)[0]), gru=nn.GRU(16, 16), head=nn.Linear(16, 16))
    assert ptekit.export(module, (torch.randn(4, 16),), shapes="1..9x16", precision="int8-dynamic").report.check.passed


def test_an_output_loses_the_axes_that_eager_squeezes(tmp_path):
    module = Function(lambda x, head: (2 * head(x).squeeze(), x.sum(0), x.sum(1).squeeze(0)), head=nn.Linear(3, 1))
    sizes = (1, 1, 3), (4, 1, 3), (1, 5, 3), (2, 3, 3)
    program = assert_right(module, "1..4x1..5x3", (2, 2, 3), *sizes)
    loaded = ptekit.load(program)
    assert [loaded(torch.randn(size))[0].shape for size in sizes] == [(), (4,), (5,), (2, 3)]
    assert ptekit.check(program.save(tmp_path)).passed


def test_a_test_of_values_that_only_raises_is_left_out_and_noted():
    def guarded(x):
        if not x.isfinite().all() or (x > 99).any():
            raise ValueError("too large")
        return x + 1

    assert "if not x.isfinite()" in " ".join(assert_right(Function(guarded), (), (3,), (3,)).report.notes)


def test_a_slice_whose_end_is_a_value():
    module, x = Function(lambda x, n: x[1 : n.item() : 2].sum(0)), torch.randn(7, 3)
    program = ptekit.export(module, (x, torch.tensor(4)))
    for end in map(torch.tensor, (0, 2, 7, 99, -2)):
        torch.testing.assert_close(on_stock_runtime(program, x, end)[0], module(x, end))


RECURRENT = [
    nn.LSTM(4, 6, batch_first=True, bidirectional=True, proj_size=3),
    nn.GRU(4, 3, 2, bias=False, batch_first=True),
    nn.RNN(4, 3, nonlinearity="relu", batch_first=True),
]


@pytest.mark.parametrize("layer", RECURRENT)
def test_a_recurrent_layer_loops_over_a_dynamic_length(layer):
    assert_right(layer, "1..3x1..700x4", (2, 5, 4), (1, 1, 4), (3, 300, 4))


@pytest.mark.parametrize("layer", RECURRENT)
def test_a_recurrent_layer_is_unrolled_for_a_target_with_no_loops(layer):
    def unrolled(most):
        model = ptekit.Model(layer, (torch.randn(2, 3, 4),), dynamic_shapes=({1: Dim("n", max=most)},))
        return capture(model, has_loops=False).graph.module

    graph = unrolled(4)
    assert "scan" not in map(operator_name, graph.graph.nodes)
    torch.testing.assert_close(graph(x := torch.randn(2, 2, 4)), tensors_in(layer(x)))
    with pytest.raises(ptekit.PtekitError, match="limit of 512"):
        unrolled(600)


@torch.no_grad()
def test_an_encoder_with_either_mask():
    def encode(x, causal, padding, encoder):
        return encoder(x / math.sqrt(x.shape[1]), causal), encoder(x, src_key_padding_mask=padding)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1, nn.LayerNorm(8))
    module, x = Function(encode, encoder=encoder).eval(), torch.randn(2, 4, 8)
    causal, at_the_end = nn.Transformer.generate_square_subsequent_mask(4), torch.arange(4) >= torch.tensor([[4], [2]])
    program = ptekit.export(module, (x, causal, at_the_end), shapes=["2x2..9x8", "2..9x2..9", "2x2..9"])
    for padding in (at_the_end, at_the_end.flip(1)):
        torch.testing.assert_close(on_stock_runtime(program, x, causal, padding), list(module(x, causal, padding)))


@dataclass
class Detection:
    scores: torch.Tensor
    best: torch.Tensor


def test_strides_aliases_formats_train_mode_and_other_arguments():
    def detect(picture, a, b, gain, net):
        scores = net(picture).flatten(1) * gain + a.add_(1).t().sum(1)[0] * b[0, 1]
        return Detection(scores, scores.argmax(1))

    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.GroupNorm(2, 4))
    module, square = Function(detect, net=net.to(memory_format=torch.channels_last)).train(), torch.zeros(2, 2).t()
    example = torch.randn(5, 5, 3).permute(2, 0, 1)[None], square, square, 0.5
    program = ptekit.export(module, example, shapes=["1..4x3x5x5", "2x2", "2x2"])
    assert module.training and not square.any()
    inputs = torch.randn(3, 3, 5, 5), torch.randn(2, 2), torch.randn(2, 2)
    actual = on_stock_runtime(program, *(x.clone() for x in inputs))
    torch.testing.assert_close(actual, list(tensors_in(module.eval()(*inputs, 0.5))))
