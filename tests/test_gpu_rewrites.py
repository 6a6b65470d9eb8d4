"""The rewrites for GPUs leave the results as they were, and only forms that have kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Attention, Function, captured, sqnr_db
from torch import nn
from torch.export import Dim

from ptekit.capture import capture
from ptekit.nodes import operator_name
from ptekit.rewrites import rewrite
from ptekit.upstream.torch_internals import named_arguments


def nodes_of(graph, prefix):
    return [node for node in graph.module.graph.nodes if operator_name(node).startswith(prefix)]


@settings(max_examples=60)
@given(axes=st.integers(1, 3), is_transposed=st.booleans(), is_batched=st.booleans(), data=st.data())
def test_every_convolution_becomes_a_dense_one_with_the_same_result(axes, is_transposed, is_batched, data):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    channels, groups = data.draw(st.sampled_from([((4, 6), 1), ((4, 6), 2), ((4, 4), 4), ((2, 4), 2)]))
    options = {"stride": per_axis(1, 3), "dilation": per_axis(1, 3), "padding": per_axis(0, 4), "groups": groups}
    if is_transposed:
        options["output_padding"] = tuple(data.draw(st.integers(0, step - 1)) for step in options["stride"])
    elif padding := data.draw(st.sampled_from([None, "same", "valid"])):
        options |= {"padding": padding, "stride": 1}
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{axes}d")
    layer = kind(*channels, per_axis(1, 3 if axes < 3 else 2), bias=data.draw(st.booleans()), **options)
    x = torch.randn(*[2] * is_batched, channels[0], *per_axis(9, 11))
    graph = rewrite(captured(layer, x).graph, ["dense_convolution", "fold_constants"])
    torch.testing.assert_close(graph.module(x)[0], layer(x))
    for node in nodes_of(graph, "aten::conv"):
        assert node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.conv3d.default)
        assert set(named_arguments(node)["dilation"]) == {1} and named_arguments(node)["groups"] < 4


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "weight"),
    [
        (7, 2, 3, (8, 16, 4, 4)),
        (16, 16, 0, (8, 768, 1, 1)),
        ((3, 5), (2, 3), 1, (8, 32, 2, 2)),
        (1, 2, 0, (8, 3, 1, 1)),
    ],
)
def test_a_stride_over_few_channels_fills_the_tiles_at_any_batch(kernel, stride, padding, weight):
    layer, sizes = nn.Conv2d(3, 8, kernel, stride, padding), ({0: Dim("batch", max=5)},)
    graph = captured(layer, torch.randn(2, 3, 37, 32), dynamic_shapes=sizes).graph
    graph = rewrite(graph, ["dense_convolution", "fold_constants"])
    assert [node.args[1].meta["val"].shape for node in nodes_of(graph, "aten::conv")] == [weight]
    x = torch.randn(5, 3, 37, 32)
    torch.testing.assert_close(graph.export().module()(x)[0], layer(x))


def test_a_dilated_convolution_keeps_its_dynamic_sizes():
    layer = nn.Sequential(nn.Conv2d(2, 4, 3, stride=2, dilation=2), nn.ConvTranspose2d(4, 2, 3, stride=2, dilation=3))
    sizes = ({2: Dim.DYNAMIC(min=12, max=40), 3: Dim.DYNAMIC(min=12, max=40)},)
    graph = rewrite(captured(layer, torch.randn(1, 2, 16, 16), dynamic_shapes=sizes).graph, ["dense_convolution"])
    exported = graph.export().module()
    for x in (torch.randn(1, 2, 12, 39), torch.randn(1, 2, 21, 40)):
        torch.testing.assert_close(exported(x)[0], layer(x))


@pytest.mark.parametrize(
    ("mask", "width", "is_fused"),
    [
        (None, 16, True),
        (torch.rand(5) > 0.3, 24, True),
        (torch.rand(2, 1, 1, 5) > 0.3, 16, True),
        (torch.rand(2, 3, 5, 5) > 0.3, 16, False),
        (torch.randn(5, 5), 16, False),
        (None, 8, False),
    ],
)
def test_attention_stays_whole_only_in_the_form_that_the_fused_kernel_takes(mask, width, is_fused):
    mask = None if mask is None else torch.atleast_2d(mask)
    module = Function(lambda q, *mask: nn.functional.scaled_dot_product_attention(q, q, q, *mask))
    inputs = (torch.randn(2, 3, 5, width), *([] if mask is None else [mask]))
    graph = rewrite(captured(module, *inputs).graph, ["fused_attention"])
    torch.testing.assert_close(graph.module(*inputs)[0], module(*inputs))
    masks = [named_arguments(node)["attn_mask"] for node in nodes_of(graph, "aten::scaled_dot")]
    assert len(masks) == is_fused and all(own is None or own.meta["val"].shape == (2, 1, 5, 5) for own in masks)


def test_bfloat16_halves_the_weights_and_keeps_the_ends_in_float32():
    model = Attention().as_model()
    graph = rewrite(capture(model).graph, ["fused_attention", "to_bfloat16"])
    assert {node.meta["val"].dtype for node in nodes_of(graph, ("aten::linear", "aten::scaled"))} == {torch.bfloat16}
    assert {x.dtype for x in graph.module.state_dict().values() if x.ndim == 2} == {torch.bfloat16}
    (actual,) = graph.module(*graph.example)
    assert actual.dtype == torch.float32 and 40 < sqnr_db(model.module(*graph.example), actual) < 90
