"""Grouped 4-bit weights, on models of any kind."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Function, convnet, sqnr_db
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.quantize.grids import GROUP, in_4_bits


def correlated(rows, width, seed=0):
    """Inputs that mostly lie in few directions, as real ones do."""
    directions = torch.randn(6, width, generator=torch.Generator().manual_seed(7))
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 6, generator=generator) @ directions + 0.1 * torch.randn(rows, width, generator=generator)


@given(
    rows=st.integers(1, 5), groups=st.integers(1, 4), size=st.sampled_from([0, 1e-20, 1, 1e9]), seed=st.integers(0, 9)
)
def test_every_weight_lands_on_a_grid_that_xnnpack_can_hold(rows, groups, size, seed):
    weight, x = size * correlated(rows, groups * GROUP, seed).flip(1), correlated(3, groups * GROUP, seed)
    for products in (None, x.T @ x):
        rounded = in_4_bits(weight, products)
        assert rounded.steps.min() >= -8 and rounded.steps.max() <= 7 and rounded.scales.shape == (rows, groups)
        assert torch.equal(rounded.scales.bfloat16().float(), rounded.scales) and (rounded.scales > 1e-30).all()
        assert size < 1 or sqnr_db(weight, rounded.values()) > 8


def test_compensated_rounding_beats_the_nearest_on_new_inputs():
    weight, seen, unseen = torch.randn(40, 160), correlated(500, 160), correlated(200, 160, seed=1)
    nearest, compensated = (
        sqnr_db(unseen @ weight.T, unseen @ in_4_bits(weight, products).values().T)
        for products in (None, seen.T @ seen)
    )
    assert compensated > nearest + 8


def test_an_ordinary_model_gets_4_bits_and_an_odd_width_gets_8():
    module = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 40), nn.Tanh(), nn.Linear(40, 8))
    data, sizes = correlated(400, 256).split(8), ({0: Dim("rows", max=8)},)
    program = ptekit.export(module, (data[0],), None, sizes, precision="int4", data=data)
    assert len(program.buffer) < 0.7 * sum(x.numel() for x in module.parameters()) and not program.plan.widen
    assert program.report.delegation.share == 1
    assert sqnr_db(module(x := correlated(3, 256, seed=2)), ptekit.load(program)(x)) > 20


def test_the_search_widens_the_layer_that_matters():
    quiet, loud = nn.Linear(64, 64), nn.Linear(64, 64)
    module, data = (
        Function(lambda x, quiet, loud: 0.01 * quiet(x) + loud(x), quiet=quiet, loud=loud),
        torch.randn(32, 16, 64),
    )
    program = ptekit.export(module, (data[0],), precision="int4", data=list(data), min_sqnr=32)
    assert [kept.module for kept in program.plan.widen] == ["loud"] and not program.plan.keep_float


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_loud_input_does_not_drown_the_others(has_norm):
    loudness, norm, layer = torch.ones(64).index_fill(0, torch.tensor(3), 300), nn.LayerNorm(64), nn.Linear(64, 32)
    norm.weight.data, layer.weight.data = loudness, layer.weight.data / loudness
    data = list(torch.randn(16, 32, 64) * (1 if has_norm else loudness))
    program = ptekit.export(
        nn.Sequential(*[norm] * has_norm, layer), (data[0],), precision="int4", data=data, min_sqnr=17
    )
    assert not program.plan.widen and not program.plan.keep_float


def test_a_model_with_no_linear_layer_is_refused():
    with pytest.raises(ptekit.PtekitError, match="no linear layer"):
        ptekit.export(convnet()[:3], (torch.randn(1, 3, 8, 8),), precision="int4")
