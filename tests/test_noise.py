"""Models that draw random numbers: the file draws as the model does, and a fault cannot hide in the noise."""

from unittest.mock import patch

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Function, captured, on_stock_runtime, without_repair
from test_repair import ConfusedCompiler
from torch import nn
from torch.nn import functional as F

import ptekit
from ptekit.nodes import operator_name
from ptekit.rewrites import operators, rewrite
from ptekit.upstream.torch_internals import is_random
from ptekit.verify.compare import Trial
from ptekit.verify.noise import scatter_faults

DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": lambda x: torch.randn_like(x),
    "randint": lambda x: torch.randint(-2, 3, x.shape),
    "randperm": lambda x: torch.randperm(x.numel())[:500],
    "bernoulli": lambda x: torch.bernoulli(x),
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout of channels": lambda x: F.dropout1d(x, 0.8),
    "normal": lambda x: torch.normal(x, 3 * x),
    "in place": lambda x: x.clone().uniform_(-3, 1) + x.clone().normal_(1, 2) + x.clone().exponential_(2),
    "gumbel": lambda x: F.gumbel_softmax(x)[:, 0],
    "multinomial": lambda x: torch.multinomial(x, 2)[:, 1],
    "with replacement": lambda x: torch.multinomial(x, 5, True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_equivalent_has_eagers_distribution(name):
    x = torch.tensor([0.1, 0.25, 0.65]).repeat(3000, 1)
    graph = rewrite(captured(Function(DRAWS[name]), x).graph, ["runtime_operators"]).module
    assert {operator_name(node) for node in graph.graph.nodes if is_random(node)} == {"aten::randn"}
    (ours,), theirs = graph(x), DRAWS[name](x)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert scipy.stats.ks_2samp(*(own.flatten().double().round(decimals=4) for own in (ours, theirs))).pvalue > 1e-4


def sampled(x, encode, decode):
    mean, spread = encode(x).chunk(2, -1)
    return decode(mean + 9 * spread.sigmoid() * torch.randn_like(mean)), mean


def autoencoder():
    return Function(sampled, encode=nn.Linear(16, 32), decode=nn.Linear(16, 16))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_random_model_exports_and_its_file_stays_random(precision, tmp_path):
    module, data = autoencoder(), list(torch.randn(16, 4, 16))
    program = ptekit.export(module, (data[0],), precision=precision, data=data)
    assert "draws random numbers" in " ".join(program.report.check.notes)
    first, second = (on_stock_runtime(program, data[0]) for _ in range(2))
    assert not torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])
    assert ptekit.check(program.save(tmp_path)).passed


def test_a_fault_that_the_noise_would_hide_is_found():
    program = ptekit.export(autoencoder(), (torch.randn(4, 16),), target=ConfusedCompiler())
    assert [kept.operator for kept in program.plan.keep_on_cpu] == ["aten::sigmoid"]


def test_noise_of_the_wrong_size_is_refused():
    too_quiet = {torch.ops.aten.randn_like.default: lambda x, **_: torch.randn(x.shape) / 3}
    with (
        patch.dict(operators._EQUIVALENTS, too_quiet),
        without_repair(),
        pytest.raises(ptekit.CheckError, match="does not scatter"),
    ):
        ptekit.export(autoencoder(), (torch.randn(4, 16),))


@given(name=st.sampled_from(list(DRAWS)), rows=st.integers(1, 9), is_shared=st.booleans())
def test_a_model_scatters_as_it_does_itself(name, rows, is_shared):
    def run(inputs):
        return (DRAWS[name](*inputs) * (torch.randn(()).exp() if is_shared else 1),)

    inputs = (torch.rand(rows, 3),)
    still = run(inputs)
    assert not list(scatter_faults(run, run, Trial("", inputs, still, still), ["output"]))
