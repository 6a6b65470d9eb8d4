"""Random small graphs, with random shapes, strides and dynamic axes: a file is right, or there is a PtekitError."""

import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from support import on_stock_runtime, sqnr_db
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import ptekit

# Each keeps four axes, and is continuous, so that a comparison in decibels is fair.
STEPS = {
    "relu": lambda x, layers: x.relu(),
    "relu6": lambda x, layers: F.relu6(4 * x),
    "gelu": lambda x, layers: F.gelu(x),
    "softmax": lambda x, layers: x.softmax(-1),
    "softmax over channels": lambda x, layers: x.softmax(1),
    "convolution": lambda x, layers: layers[0](x),
    "transposed": lambda x, layers: layers[1](x),
    "group norm": lambda x, layers: layers[2](x + 100),
    "prelu": lambda x, layers: layers[3](x),
    "transpose": lambda x, layers: x.transpose(2, 3),
    "flip": lambda x, layers: x.flip(2) - x,
    "resize": lambda x, layers: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "max pool": lambda x, layers: F.max_pool2d(x, 3, 1, 1),
    "adaptive pool": lambda x, layers: F.adaptive_max_pool2d(x, (3, 4)),
    "gate": lambda x, layers: x * x.amax(1, keepdim=True).sigmoid(),
    "centre": lambda x, layers: x - x.mean((2, 3), keepdim=True) / 2,
    "sort": lambda x, layers: x.sort(2).values,
    "cumulate": lambda x, layers: x.tanh().cumprod(1) + x.cumsum(3),
    "join": lambda x, layers: torch.cat([x, x[:, :, 1:]], 2),
    "product": lambda x, layers: x @ x.transpose(2, 3) * x.shape[3] ** -0.5,
    "low pass": lambda x, layers: (
        torch.fft.ifft(torch.fft.fft(x, dim=1) * torch.arange(4.0)[:, None, None], dim=1).real
    ),
    "pad to a multiple": lambda x, layers: F.pad(x, (0, -x.shape[3] % 4)),
    "by the batch's length": lambda x, layers: x + x.sum(0) / len(x),
    "branch on a size": lambda x, layers: -x if x.shape[2] % 5 == 1 else x,
    "in place": lambda x, layers: x.clone().mul_(2).add_(x),
}


class Chain(nn.Module):
    def __init__(self, names):
        super().__init__()
        layers = nn.Conv2d(4, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 2, groups=2), nn.GroupNorm(2, 4), nn.PReLU(4)
        self.names, self.layers = names, nn.ModuleList(layers)

    def forward(self, x):
        for name in self.names:
            x = STEPS[name](x, self.layers)
        return x


@settings(max_examples=12)
@given(
    names=st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5),
    shape=st.tuples(st.integers(1, 3), st.just(4), st.integers(4, 9), st.integers(4, 9)),
    layout=st.permutations(range(4)),
    dynamic=st.sets(st.sampled_from([0, 2, 3]), max_size=2),
    seed=st.integers(0, 999),
)
def test_no_wrong_file_and_no_other_error(names, shape, layout, dynamic, seed):
    torch.manual_seed(seed)
    module, example = Chain(names), torch.empty_permuted(shape, layout).normal_()
    least = {axis: 4 if axis else 1 for axis in dynamic}
    sizes = {axis: Dim.DYNAMIC(min=low, max=12) for axis, low in least.items()}
    try:
        program = ptekit.export(module, (example,), dynamic_shapes=(sizes,))
    except ptekit.PtekitError as error:
        event(f"refused {names} {shape} {sorted(dynamic)}: {error}")
        return
    for _ in range(3):
        x = 3 * torch.randn(
            [int(torch.randint(least[axis], 13, ())) if axis in least else n for axis, n in enumerate(shape)]
        )
        (actual,), expected = on_stock_runtime(program, x), module(x)
        assert actual.shape == expected.shape and sqnr_db(expected, actual) > 50
