"""Operators that the stock runtime lacks or gets wrong: each equivalent equals eager, and runs."""

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Function, captured, on_stock_runtime
from torch import nn
from torch.nn import functional as F

import ptekit
from ptekit.nodes import operator_name
from ptekit.rewrites import rewrite
from ptekit.tensors import tensors_in

quick = settings(max_examples=15)


def assert_replaced(function, *inputs, gone, name="runtime_operators"):
    graph = rewrite(captured(Function(function), *inputs).graph, [name])
    assert not {operator_name(node) for node in graph.module.graph.nodes} & {f"aten::{own}" for own in gone.split()}
    torch.testing.assert_close(graph.module(*inputs), tensors_in(function(*inputs)), equal_nan=True)


@st.composite
def with_ties(draw, rank):
    """Few distinct values, so that ties are common."""
    shape = draw(st.lists(st.integers(1, 7), min_size=rank, max_size=rank))
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))).float()


@quick
@given(x=with_ties(3), dim=st.integers(-3, 2), descending=st.booleans(), has_nan=st.booleans())
def test_sorting_and_its_relatives(x, dim, descending, has_nan):
    def relatives(x):
        return (
            x.sort(dim=dim, descending=descending, stable=True),
            x.argsort(stable=True),
            x.median(dim),
            x.median(),
            x.kthvalue(1, dim, True)[0],
        )

    assert_replaced(relatives, x.masked_fill(x == 3, torch.nan) if has_nan else x, gone="sort argsort median kthvalue")


@quick
@given(x=with_ties(5), sizes=st.tuples(*[st.integers(1, 5)] * 3))
def test_adaptive_pooling(x, sizes):
    def pools(x):
        maxima = F.adaptive_max_pool3d(x, sizes, True), F.adaptive_max_pool2d(x[0], sizes[1:], True)
        return *maxima, F.adaptive_max_pool1d(x[0, 0], sizes[0], True), F.adaptive_avg_pool3d(x[0], sizes)

    assert_replaced(pools, x, gone="adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d adaptive_avg_pool3d")


@quick
@given(
    kernel=st.tuples(*[st.integers(2, 3)] * 3),
    stride=st.sampled_from([None, 1, (2, 1, 3)]),
    padding=st.integers(0, 1),
    ceil_mode=st.booleans(),
    counts_padding=st.booleans(),
    divisor=st.sampled_from([None, 5]),
)
def test_pooling_in_three_dimensions(kernel, stride, padding, ceil_mode, counts_padding, divisor):
    def pools(x):
        maxima = [F.max_pool3d(x, kernel, stride, padding, (2, 1, 2), ceil_mode, indices) for indices in (False, True)]
        return maxima, F.avg_pool3d(x[0], kernel, stride, padding, ceil_mode, counts_padding, divisor)

    assert_replaced(
        pools, torch.randint(0, 9, (2, 2, 6, 5, 7)).float(), gone="max_pool3d max_pool3d_with_indices avg_pool3d"
    )


@quick
@given(
    x=with_ties(2),
    dim=st.integers(-2, 1),
    reduce=st.sampled_from(["sum", "mean", "prod", "amax", "amin"]),
    include_self=st.booleans(),
)
def test_scatters_that_reduce(x, dim, reduce, include_self):
    index = torch.randint(0, x.shape[dim], (max(x.shape[0] - 1, 1), x.shape[1]))
    scatter = lambda x, index, src: x.scatter_reduce(dim, index, src, reduce, include_self=include_self)  # noqa: E731
    assert_replaced(scatter, x, index, torch.randn(8, 8), gone="scatter_reduce")


@quick
@given(mode=st.sampled_from(["sum", "mean", "max"]), has_last=st.booleans(), padding=st.sampled_from([None, 2]))
def test_embedding_bags(mode, has_last, padding):
    def bags(ids, offsets, table, weights):
        options = {"mode": mode, "padding_idx": padding}
        weights = weights if mode == "sum" else None
        ragged = F.embedding_bag(
            ids, table, offsets, per_sample_weights=weights, include_last_offset=has_last, **options
        )
        return ragged, F.embedding_bag(ids.reshape(2, 4), table, **options)

    offsets = torch.tensor([0, 3, 3, 4, 8])
    assert_replaced(bags, torch.randint(0, 5, (8,)), offsets, torch.randn(5, 3), torch.randn(8), gone="embedding_bag")


@quick
@given(x=with_ties(2), dim=st.integers(-2, 1), divisor=st.sampled_from([-3, 2, 5]))
def test_running_products_and_remainders(x, dim, divisor):
    def all_of_them(x, n):
        searches = [torch.searchsorted(torch.arange(-2.0, 2), x, right=right) for right in (False, True)]
        return x.cumprod(dim), n.cumprod(dim), x.cummax(dim), n.cummax(dim), x.logcumsumexp(dim), n % divisor, searches

    assert_replaced(all_of_them, x, x.long(), gone="cumprod cummax logcumsumexp remainder searchsorted")


def test_large_integers_keep_every_digit_on_the_stock_runtime():
    def everything(x, y):
        rests = x % 1000, x % y, x % (2**61 - 1), x[0] % -97, torch.remainder(2**53 + 1, y), x.fmod(-7), x.fmod(y)
        quotients = x.div(7, rounding_mode="trunc"), x.div(y, rounding_mode="trunc"), x.int() % -97, x.byte() % 7
        powers = y**7, x.square(), y ** (y % 40), 3 ** (y % 40), y.sign() ** y, y.int() ** 5
        sums = x.sum(0), x.reshape(2, -1).sum(-2, True), x.int().sum(0, dtype=torch.int32), (y.double() + 2**40).sum(0)
        return *rests, *quotients, *powers, *sums, x.floor(), x.ceil(), x.trunc()

    program = ptekit.export(Function(everything), (torch.arange(64), torch.arange(1, 65)))
    for bits in (4, 30, 63):
        x, y = (
            torch.randint(-(2**bits), 2**bits - 1, (64,)),
            torch.randint(1, 999, (64,)) * torch.randn(64).sign().long(),
        )
        torch.testing.assert_close(on_stock_runtime(program, x, y), list(everything(x, y)), atol=0, rtol=0)


@given(bounds=st.lists(st.sampled_from([(0, 6), (0, None), (-1, 1), (None, 2), (-5, 0.5)]), min_size=2, max_size=3))
@quick
def test_a_clamp_of_a_clamp_is_one(bounds):
    def clamps(x):
        for low, high in bounds:
            x = x.relu() if (low, high) == (0, None) else x.clamp(low, high)
        return x

    x = 9 * torch.randn(40)
    graph = rewrite(captured(Function(clamps), x).graph, ["merge_clamps"])
    assert sum(node.op == "call_function" for node in graph.module.graph.nodes) == 1
    torch.testing.assert_close(graph.module(x)[0], clamps(x))


@quick
@given(x=with_ties(2), dim=st.integers(-2, 1), keepdim=st.booleans())
def test_statistics_of_values(x, dim, keepdim):
    def statistics(x, gappy):
        counts = x.histc(5), x.histc(3, -1, 2), x.unique(True, True, True), x.unique_consecutive(True, True)
        return x.mode(dim, keepdim)[0], gappy.nanmedian(dim, keepdim)[0], *counts, x.nonzero(), x.quantile(0.3, dim)

    gone = "mode nanmedian histc _unique2 unique_consecutive nonzero quantile sort"
    assert_replaced(statistics, x, x.masked_fill(x == 2, torch.nan), gone=gone)


def test_elementwise_functions_at_special_values():
    def functions(x, y, n):
        return x.hypot(y), x.fmax(y), x.fmin(y), x.copysign(y.nan_to_num()), x.exp2(), x.angle(), n >> 1, n << 2

    x, y = torch.cartesian_prod(*[torch.tensor([0.0, -0.0, 1.5, -2, 1e30, 1e-30, torch.nan])] * 2).t().contiguous()
    assert_replaced(functions, x, y, torch.arange(-4, 4), gone="hypot fmax fmin copysign exp2 angle __rshift__")


@settings(max_examples=6)
@given(size=st.integers(1, 4), batch=st.sampled_from([(), (3,)]))
def test_small_matrices(size, batch):
    def algebra(a, b):
        square = a @ a.mT + torch.eye(size)
        return a.inverse(), a.det(), torch.linalg.solve(a, b), torch.linalg.cholesky(square, upper=size == 3)

    # The large entries lie off the diagonal, so rows must be swapped.
    a = (0.3 * torch.randn(*batch, size, size) + 2 * torch.eye(size).roll(1, 0)).double()
    assert_replaced(algebra, a, torch.randn(*batch, size, 2).double(), gone="inverse det linalg_solve linalg_cholesky")


@settings(max_examples=8)
@given(
    shape=st.tuples(st.integers(2, 7), st.integers(2, 8)),
    length=st.integers(2, 9),
    dim=st.integers(-2, 1),
    norm=st.sampled_from(["forward", "backward", "ortho"]),
)
def test_fourier_transforms(shape, length, dim, norm):
    def transforms(x, y):
        z = torch.complex(x, y)
        results = torch.fft.ifft(z, length, dim, norm), torch.fft.fft2(x, norm=norm), torch.fft.rfft2(x)
        return *map(torch.view_as_real, results), torch.fft.irfft(z, length, dim, norm), torch.fft.irfft2(z)

    assert_replaced(transforms, torch.randn(shape), torch.randn(shape), gone="complex fft_ifft _fft_c2c _fft_c2r")


def test_complex_numbers_run_on_the_stock_runtime():
    def everything(audio, z, window, weight):
        spectrum = torch.stft(audio, 16, 4, window=window, return_complex=True)
        mixed = torch.einsum("bft,fg->bgt", spectrum, weight) * torch.polar(spectrum.abs().sigmoid(), audio[0, 0])
        rotated = torch.view_as_complex(audio.reshape(2, -1, 2)) * torch.exp(1j * audio[:, ::2])
        return torch.istft(mixed, 16, 4, window=window), rotated.conj().imag, (z / (z + 3)).angle(), z.sqrt()

    module = Function(everything, window=torch.hann_window(16), weight=torch.randn(9, 9, dtype=torch.cfloat))
    inputs = torch.randn(2, 48), torch.randn(5, dtype=torch.cfloat)
    program = ptekit.export(module, inputs)
    torch.testing.assert_close(on_stock_runtime(program, *inputs), list(module(*inputs)), atol=1e-4, rtol=1e-4)


def test_a_detectors_last_steps():
    def detect(boxes, scores, features):
        boxes, scores = boxes[scores > 0.3], scores[scores > 0.3]
        best = torchvision.ops.nms(boxes, scores, 0.2)[:6]
        return best, boxes[best], torchvision.ops.roi_align(features, [fixed[:4] - 9, fixed[4:]], (3, 2), 0.5, 2, True)

    def scene(top_score):
        corners = 20 * torch.rand(24, 2)
        boxes = torch.cat([corners, corners + 4 + 9 * torch.rand(24, 2)], 1)
        return boxes, top_score * torch.rand(24), torch.randn(2, 2, 12, 15)

    fixed = scene(1)[0][:7]
    program = ptekit.export(Function(detect), scene(1))
    for inputs in map(scene, (1, 0.4, 0.1)):
        torch.testing.assert_close(on_stock_runtime(program, *inputs), list(detect(*inputs)))


@torch.library.custom_op("ptekit_test::square", mutates_args=())
def square(x: torch.Tensor, through_numpy: bool) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 2) if through_numpy else x * x


square.register_fake(lambda x, through_numpy: torch.empty_like(x))


def test_a_custom_operator_is_traced_through_or_named():
    x = torch.randn(3)
    assert torch.equal(on_stock_runtime(ptekit.export(Function(lambda x: square(x, False)), (x,)), x)[0], x * x)
    with pytest.raises(ptekit.PtekitError, match="no kernel for ptekit_test::square"):
        ptekit.export(Function(lambda x: square(x, True)), (x,))


def test_they_all_run_at_any_length_with_no_repair():
    def everything(x, ids, bag, norm):
        volume = x.reshape(-1, 2, 2, 4).transpose(0, 1)[None]
        pools = F.adaptive_max_pool3d(volume, 2), F.avg_pool3d(volume, 2), F.adaptive_avg_pool1d(x.t()[None], 3)
        scaled = x * x.shape[0] ** -0.5 + norm(x.t()[None] + 1000)[0].t()
        return *x.round().sort(0), x.median(1)[0], x.cumprod(0), *pools, scaled, bag(ids[None]), (ids - 3) % 4

    module = Function(everything, bag=nn.EmbeddingBag(7, 3, mode="max"), norm=nn.GroupNorm(2, 16))
    inputs = torch.randn(6, 16), torch.randint(0, 7, (5,))
    program = ptekit.export(module, inputs, shapes=["4..20x16", "5"])
    assert not (program.plan.decompose or program.plan.keep_on_cpu)
    x = torch.randn(13, 16)
    torch.testing.assert_close(
        on_stock_runtime(program, x, inputs[1]), list(module(x, inputs[1])), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("norm", [nn.GroupNorm(1, 2), nn.InstanceNorm1d(2)])
def test_a_norm_of_values_far_from_zero(norm):
    assert not ptekit.export(norm, (torch.randn(1, 2, 200) + 2000,)).plan.decompose
