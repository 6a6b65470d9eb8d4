"""Lowering by the shortcuts must give the program that the stock steps give."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    Attention,
    Codec,
    Dilated,
    Function,
    QnnTheLongWay,
    Unnumbered,
    UnnumberedTheLongWay,
    captured,
    convnet,
    needs,
    on_stock_runtime,
)
from test_random_graphs import STEPS, Chain
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.binary import Binary
from ptekit.lowering.listing import Listing, Weight
from ptekit.targets.qnn import Qnn
from ptekit.worker import shared_worker
from ptekit.worker.channel import Message

UNCHECKED = {"check": False, "bare": True}


def both_ways(*model, **options):
    return [ptekit.export(*model, target=way(), **UNCHECKED, **options) for way in (Unnumbered, UnnumberedTheLongWay)]


def encoder():
    layers = (nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Embedding(5000, 16), *layers)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int8-dynamic"])
@pytest.mark.parametrize(
    ("build", "x"), [(convnet, torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)), (encoder, torch.arange(6)[None])]
)
def test_the_bytes_are_the_same_in_each_precision(build, x, precision):
    module = build()
    assert Listing.of(captured(module, x).graph)
    quick, long = both_ways(module, (x,), precision=precision, data="random")
    assert quick.buffer == long.buffer


def test_the_bytes_are_the_same_with_several_methods():
    quick, long = both_ways(Codec().methods())
    assert quick.buffer == long.buffer


@settings(max_examples=8)
@given(names=st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=6))
def test_the_bytes_are_the_same_for_random_graphs(names):
    quick, long = both_ways(Chain(names), (torch.randn(2, 4, 5, 6),))
    assert quick.buffer == long.buffer


def test_dynamic_sizes_give_the_same_partitions_and_results():
    quick, long = both_ways(Attention().as_model())
    places = [(x.delegation.partitions, x.delegation.share, x.planned_bytes) for x in (quick.report, long.report)]
    assert places[0] == places[1]
    for batch, length in ((1, 1), (3, 80), (2, 7)):
        inputs = torch.randn(batch, length, 32), torch.rand(batch, length) > 0.3
        assert torch.equal(on_stock_runtime(quick, *inputs)[0], on_stock_runtime(long, *inputs)[0])


@needs(Qnn())
@pytest.mark.parametrize("precision", ["fp16", "a16w8"])
def test_qnn_gets_the_same_partitions_and_results(precision):
    model = ptekit.Model(Dilated(), (torch.randn(1, 3, 12, 12),), {"gain": torch.randn(10)})
    options = {"precision": precision, "data": "random", "check_samples": 1}
    quick, long = (ptekit.export(model, target=way("SM8650"), **options).report for way in (Qnn, QnnTheLongWay))
    assert (quick.delegation, quick.check.outputs) == (long.delegation, long.check.outputs)


@pytest.mark.parametrize(
    ("module", "sizes"),
    [
        (Function(lambda x, total: x + total.add_(x.sum()), total=torch.zeros(())), None),
        (Function(lambda x: x[x > 0]), None),
        (Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), None),
        (nn.Tanh(), ({0: 2 * Dim("half", max=9)},)),
    ],
)
def test_state_value_dependent_sizes_subgraphs_and_derived_sizes_go_the_long_way(module, sizes):
    assert Listing.of(captured(module, torch.randn(4), dynamic_shapes=sizes).graph) is None


def patched_names():
    from executorch.exir.pass_base import _ExportPassBase

    functions = torch.fx.GraphModule.recompile, torch.export.ExportedProgram.run_decompositions, _ExportPassBase._fx
    return [x.__module__ for x in functions if x.__module__.startswith("ptekit")]


def test_the_worker_is_left_as_it_was():
    ptekit.export(convnet(), (torch.randn(1, 3, 8, 8),))
    assert shared_worker().call("looking", patched_names) == []


@given(
    shape=st.lists(st.integers(0, 3), max_size=3),
    dtype=st.sampled_from([torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float32, torch.complex64]),
)
def test_a_weight_crosses_unchanged_and_stays_resizable(shape, dtype):
    x = (
        (9 * torch.randn(shape[::-1])).to(dtype).permute(*reversed(range(len(shape))) or ())
        if shape
        else torch.ones((), dtype=dtype)
    )
    crossed = Message.of(Weight.of("w", x)).value().tensor()
    assert crossed.dtype == dtype and torch.equal(crossed, x) and x.untyped_storage().resizable()


def test_a_program_is_not_copied_into_the_pickle():
    binary = Binary(bytes(1 << 20), b"weights")
    assert len(Message.of(binary).pickled) < 200
    assert shared_worker().call("copying", pickle.loads, pickle.dumps(binary)) == binary
