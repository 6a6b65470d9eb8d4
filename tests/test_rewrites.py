"""Each rewrite must leave the results as they were, and do what it is for."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Function, captured, convnet, on_stock_runtime
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention

import ptekit
from ptekit.nodes import is_layer, operator_name
from ptekit.precision import Precision
from ptekit.rewrites import attention, rewrite
from ptekit.targets.xnnpack import Xnnpack


def rewritten(module, inputs, *names):
    """Return the operators and the stored bytes after rewriting, having compared the results."""
    graph = rewrite(captured(module, *inputs).graph, names)
    expected = module(*inputs)
    torch.testing.assert_close(graph.module(*inputs), expected if isinstance(expected, tuple) else (expected,))
    operators = [operator_name(node) for node in graph.module.graph.nodes if node.op == "call_function"]
    return operators, sum(x.nbytes for x in graph.module.state_dict().values())


def make_mask(kind, shape):
    """Some keys are hidden, and the first row hides them all."""
    allowed = torch.rand(shape) > 0.3
    if len(shape) > 1 and shape[-2] > 1:
        allowed[..., 0, :] = False
    hidden = {"inf": -math.inf, "min": torch.finfo(torch.float32).min}
    return allowed if kind == "bool" else torch.randn(shape).masked_fill(~allowed, hidden[kind])


@given(
    batch=st.lists(st.integers(1, 3), max_size=2),
    heads=st.sampled_from([(1, 1), (3, 3), (4, 2), (4, 1)]),
    lengths=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    kind=st.sampled_from([None, "causal", "bool", "inf", "min"]),
    scale=st.sampled_from([None, 1.0, 0.3]),
    scores_per_group=st.sampled_from([1, 20, 1 << 18]),
    is_bounded=st.booleans(),
    data=st.data(),
)
def test_attention_equals_eager(monkeypatch, batch, heads, lengths, kind, scale, scores_per_group, is_bounded, data):
    monkeypatch.setattr(attention, "SCORES_PER_GROUP", scores_per_group)
    inputs = [torch.randn(*batch, heads[0], lengths[0], 4)]
    inputs += [torch.randn(*batch, heads[1], lengths[1], width) for width in (4, 3)]
    if kind in ("bool", "inf", "min"):
        shape = [data.draw(st.sampled_from([1, size])) for size in (*batch, heads[0], lengths[0])] + [lengths[1]]
        inputs.append(make_mask(kind, shape[data.draw(st.integers(0, len(shape) - 2)) :]))
    options = {"is_causal": kind == "causal", "scale": scale, "enable_gqa": heads[0] != heads[1]}
    module = Function(lambda *tensors: scaled_dot_product_attention(*tensors, **options))
    names = ["bounded_attention"] if is_bounded else Xnnpack().rewrites(Precision.FP32)
    assert "aten::scaled_dot_product_attention" not in rewritten(module, inputs, *names)[0]


@given(rows=st.lists(st.integers(1, 4), max_size=3), has_bias=st.booleans())
def test_a_linear_layer_as_a_convolution(rows, has_bias):
    layer = nn.Linear(6, 5, has_bias)
    operators, size = rewritten(layer, [torch.randn(*rows, 6)], "linear_to_convolution")
    assert "aten::conv2d" in operators and size == sum(x.nbytes for x in layer.parameters())


def test_only_a_clip_from_0_to_6_becomes_relu6():
    module = Function(lambda x: (nn.functional.hardtanh(x, 0, 6), x.clamp(0, 6), x.clamp(0, 5), x.clamp(min=0)))
    operators, _ = rewritten(module, [9 * torch.randn(50)], "hardtanh_to_relu6")
    assert operators == ["aten::relu6"] * 2 + ["aten::clamp"] * 2


@pytest.mark.parametrize(
    ("kind", "precision"), [("bool", "fp32"), ("inf", "fp32"), ("min", "fp32"), ("causal", "fp32"), ("min", "fp16")]
)
def test_attention_of_any_length_stays_in_the_delegate(kind, precision):
    def attend(x, mask):
        heads = x.view(1, -1, 4, 8).transpose(1, 2)
        options = {"is_causal": True} if kind == "causal" else {"attn_mask": mask}
        return scaled_dot_product_attention(heads, heads, heads, **options).transpose(1, 2).reshape(x.shape)

    def inputs(length):
        return torch.randn(1, length, 32), make_mask("bool" if kind == "causal" else kind, (1, 1, length, length))

    length = Dim("length", max=40)
    shapes = ({1: length}, {2: length, 3: length})
    program = ptekit.export(Function(attend), inputs(6), dynamic_shapes=shapes, precision=precision)
    on_cpu = {operator.operator for operator in program.report.delegation.on_cpu}
    assert not on_cpu & {"aten::bmm", "aten::_softmax", "aten::permute_copy", "aten::mul"}
    assert program.report.delegation.partitions == 1 or precision == "fp16"
    tolerance = 1e-5 if precision == "fp32" else 2e-2
    for x, mask in map(inputs, (1, 17, 40)):
        torch.testing.assert_close(on_stock_runtime(program, x, mask)[0], attend(x, mask), atol=tolerance, rtol=0)


def test_long_attention_is_taken_a_few_heads_at_a_time():
    query = torch.randn(1, 4, 512, 8)
    operators, _ = rewritten(Function(lambda x: scaled_dot_product_attention(x, x, x)), [query], "plain_attention")
    assert operators.count("aten::softmax") == 4


def test_layers_share_the_work_on_their_mask():
    def two_layers(x, mask):
        x = scaled_dot_product_attention(x, x, x, mask)
        return scaled_dot_product_attention(x, x, x, mask)

    inputs = torch.randn(1, 2, 5, 4), make_mask("bool", (5, 5))
    assert rewritten(Function(two_layers), inputs, "plain_attention", "merge_duplicates")[0].count("aten::any") == 1


def test_constant_work_is_folded_and_its_source_dropped():
    module = Function(lambda x, table: x + table.sin()[:10].mean(1), table=torch.randn(1000, 100))
    assert rewritten(module, [torch.randn(10)], "fold_constants") == (["aten::add"], 40)


@pytest.mark.parametrize(
    ("function", "tables"),
    [
        (lambda x, table: x[:, None] + torch.ones(400, 400).tril(), 0),
        (lambda x, table: x[:, None] * (table[0] * 2).expand(400, 400), 0),
        (lambda x, table: (x[None] @ table) + (x[None] @ table.t()), 1),
    ],
)
def test_folding_does_not_bloat(function, tables):
    table = torch.randn(400, 400) / 20
    _, stored = rewritten(Function(function, table=table), [torch.randn(400)], *Xnnpack().rewrites(Precision.FP32))
    assert stored < tables * table.nbytes + 4000


def test_state_and_randomness_are_never_folded_or_merged():
    module = Function(lambda x, count: x + count.add_(1) * 2 + torch.rand(3) - torch.rand(3), count=torch.zeros(3))
    graph = rewrite(captured(module, torch.zeros(3)).graph, ["fold_constants", "merge_duplicates"])
    first, second = (graph.module(torch.zeros(3))[0] for _ in range(2))
    assert (first - 2).abs().max() < 1 and (second - 4).abs().max() < 1
    assert not torch.allclose(first + 2, second)


def test_batch_norm_is_folded_only_where_it_normalizes_the_layers_channels():
    assert not any(
        "batch_norm" in name for name in rewritten(convnet(), [torch.randn(2, 3, 5, 5)], "fold_batch_norm")[0]
    )
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    module[1].running_mean.normal_()
    assert rewritten(module, [torch.randn(2, 4)], "fold_batch_norm")[0] == ["aten::linear"]
    assert "aten::batch_norm" in rewritten(module, [torch.randn(2, 4, 4)], "fold_batch_norm")[0]


def test_products_with_constants_become_linear():
    members = {"first": torch.randn(4, 5), "second": torch.randn(5, 3), "bias": torch.randn(3)}
    module = Function(lambda x, first, second, bias: torch.addmm(bias, x @ first, second), **members)
    assert rewritten(module, [torch.randn(2, 4)], "matmul_to_linear")[0] == ["aten::linear"] * 2


def test_no_ops_go_but_outputs_stay_distinct():
    def function(x, dropout):
        y = dropout(x.clone()).expand(2, 3).reshape(2, 3)[:].sin()
        return y, y.clone(), x.clone()

    operators, _ = rewritten(Function(function, dropout=nn.Dropout()).eval(), [torch.randn(2, 3)], "drop_no_ops")
    assert operators == ["aten::sin", "aten::clone", "aten::clone"]


def test_duplicates_differ_by_the_type_of_a_number():
    module = Function(lambda x: ((x + 1) * 2, (x + 1.0) * 2, (x + 1) * 3))
    assert rewritten(module, [torch.arange(3)], "merge_duplicates")[0].count("aten::add") == 2


@given(
    kernel=st.tuples(st.sampled_from([3, 5, 6, 7, 9]), st.sampled_from([3, 5, 7, 9, 13])),
    stride=st.integers(1, 2),
    extra_padding=st.integers(-1, 1),
    has_bias=st.booleans(),
)
def test_a_large_depthwise_kernel_becomes_small_ones(kernel, stride, extra_padding, has_bias):
    layer = nn.Conv2d(3, 3, kernel, stride, [n // 2 + extra_padding for n in kernel], groups=3, bias=has_bias)
    operators, size = rewritten(layer, [torch.randn(2, 3, 11, 14)], "split_depthwise")
    is_split = math.prod(kernel) > 25 and kernel[0] % 2 and kernel[1] < 13 and extra_padding >= 0
    assert ("aten::add" in operators) == bool(is_split) and size == sum(x.nbytes for x in layer.parameters())


@given(moves=st.lists(st.tuples(st.integers(-9, 9), st.integers(-3, 2)), min_size=1, max_size=3))
def test_a_roll_becomes_slices(moves):
    shifts, axes = zip(*moves, strict=True)
    x = torch.randn(2, 3, 5)
    operators, _ = rewritten(Function(lambda x: x.roll(shifts, axes)), [x], "roll_as_slices")
    assert ("aten::roll" in operators) == all(shift % x.shape[axis] == 0 for shift, axis in moves)


def last_block(x, rows, first, norm, second, gain):
    hidden = norm(first(x) + x)
    return rows(hidden + second(hidden).sigmoid() * gain + x.mean(1, keepdim=True))


@given(
    rows=st.sampled_from([0, -1, 2, slice(1, 3), slice(None, -3), slice(-2, None), slice(0, 4, 2)]),
    axis=st.integers(0, 2),
    gain=st.sampled_from([(), (6,), (5, 1), (5, 6), (4, 1, 1)]),
    normalized=st.sampled_from([(6,), (5, 6)]),
)
def test_rows_that_nothing_reads_are_not_computed(rows, axis, gain, normalized):
    parts = {"first": nn.Linear(6, 6), "norm": nn.LayerNorm(normalized), "second": nn.Linear(6, 6)}
    module = Function(
        partial(last_block, rows=lambda x: x[(slice(None),) * axis + (rows,)]), gain=torch.randn(gain), **parts
    )
    graph = rewrite(captured(module, x := torch.randn(4, 5, 6)).graph, ["select_early"])
    torch.testing.assert_close(graph.module(x)[0], module(x))
    first, second = (node.meta["val"].numel() < x.numel() for node in graph.module.graph.nodes if is_layer(node))
    is_simple = axis < 2 and getattr(rows, "step", None) is None
    assert (first, second) == (is_simple and axis < 3 - len(normalized), is_simple)


@pytest.mark.parametrize("row", [0, -1])
def test_one_token_of_a_dynamic_length_is_selected_early_unless_the_rest_is_read(row):
    def export(function):
        model = ptekit.Model(Function(function, layer=nn.Linear(8, 8)), (torch.randn(1, 5, 8),))
        model = replace(model, dynamic_shapes=(({1: Dim("n", max=999)},),))
        return ptekit.export(model).report

    assert export(lambda x, layer: layer(x).tanh()[:, row]).planned_bytes < 1.1 * 999 * 8 * 4
    assert export(lambda x, layer: ((y := layer(x))[:, row], y)).check.passed


@pytest.mark.parametrize("precision", ["fp32", "int8-dynamic"])
def test_a_vision_block_is_one_partition(precision):
    def block(x, norm, first, others, out):
        query = first(normed := norm(x.roll(2, 1))).unflatten(-1, (2, 8)).transpose(1, 2)
        heads = query, *others(normed).unflatten(-1, (2, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        return x + nn.functional.hardsigmoid(out(scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))

    module = Function(
        block, norm=nn.LayerNorm(16), first=nn.Linear(16, 16), others=nn.Linear(16, 32), out=nn.Linear(16, 16)
    )
    delegation = ptekit.export(module, (100 + torch.randn(1, 9, 16),), precision=precision).report.delegation
    assert (delegation.partitions, delegation.on_cpu) == (1, ())


@pytest.mark.parametrize("sizes", [None, ({0: Dim("n", max=9)},)])
def test_a_norm_in_the_delegate_is_exact_on_constant_and_offset_rows(sizes):
    norm, x = nn.LayerNorm(768, eps=1e-12), torch.randn(5, 768)
    program = ptekit.export(norm, (x,), dynamic_shapes=sizes)
    x = x * torch.tensor([[0], [0], [0], [1], [1e-6]]) + torch.tensor([[0], [3.3], [100], [1e4], [0]])
    assert not program.report.delegation.on_cpu
    torch.testing.assert_close(on_stock_runtime(program, x)[0], norm.double()(x.double()).float(), atol=1e-4, rtol=0)


def rotated(x, angles):
    halves = x.transpose(1, 2)
    turned = torch.cat([-halves[..., 2:], halves[..., :2]], -1)
    return (halves * angles.cos()[None, None] + turned * angles.sin()[None, None]).transpose(2, 1) + 1


@pytest.mark.parametrize(
    ("function", "transposes"),
    [
        (rotated, 2),  # Those of the angles, which move nothing.
        (lambda x, _: (x.transpose(1, 2)[:, :2] * 2).transpose(1, 2) + 1, 2),
        (lambda x, _: (x.transpose(1, 2) * 2).transpose(1, 2) + 1, 0),
        (lambda x, _: (y := x.transpose(1, 2) * 2).transpose(1, 2) + y.sum(), 2),
        (lambda x, angles: (x.transpose(1, 2) * angles).transpose(1, 2) + 1, 2),
    ],
)
def test_transposes_cancel_only_around_what_suits_either_layout(function, transposes):
    operators, _ = rewritten(Function(function), (torch.randn(2, 5, 3, 4), torch.randn(5, 4)), "cancel_transposes")
    assert operators.count("aten::transpose") == transposes


def test_slices_splits_and_means_of_a_dynamic_length_stay_in_the_delegate():
    def function(x):
        first, second, third = x.split([2, 4, 2], -1)
        return (first**3 + third) * (second.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt(), x[:, :, -3:-1] * x[1:, :, :1]

    program = ptekit.export(Function(function), (torch.randn(2, 5, 8),), None, [({1: Dim("length", max=9)},)])
    assert program.report.delegation.share == 1
    for length in (1, 9, 4):
        torch.testing.assert_close(tuple(on_stock_runtime(program, x := torch.randn(2, length, 8))), function(x))
