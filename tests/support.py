"""Small models, and targets with faults put in on purpose."""

import os
import signal
import time
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.capture import capture
from ptekit.evidence import Evidence
from ptekit.preprocess import ImageRecipe
from ptekit.targets import find_target
from ptekit.targets.cuda import Cuda
from ptekit.targets.qnn import Qnn
from ptekit.targets.xnnpack import Xnnpack
from ptekit.upstream.runtime import stock_runtime


class Function(nn.Module):
    """A function of tensors as a module. Keywords become its buffers, or its sub-modules."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.members = function, list(members)
        for name, member in members.items():
            (self.add_module if isinstance(member, nn.Module) else self.register_buffer)(name, member)

    def forward(self, *inputs):
        return self.function(*inputs, **{name: getattr(self, name) for name in self.members})


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


def convnet():
    norm = nn.BatchNorm2d(8)
    norm.running_mean.normal_(0, 0.2)
    norm.running_var.uniform_(0.5, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm, nn.ReLU(inplace=True), *head).eval()


class Dilated(nn.Module):
    """Has a convolution of each kind that the stock CUDA flow cannot compile or is slow at, and a keyword argument."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.dense = nn.Conv2d(16, 16, 3, padding=1)
        self.wide = nn.Conv2d(16, 16, 3, padding=2, dilation=2)
        self.depthwise = nn.Conv2d(16, 16, 3, stride=2, dilation=2, groups=16)
        self.head = nn.Linear(16, 10)
        self.eval()

    def forward(self, x, *, gain):
        x = self.wide(self.dense(self.stem(x)).relu())
        return self.head(self.depthwise(x).mean((2, 3))) * gain


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.into, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, mask):
        heads = self.into(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask[:, None, None, :])
        return x + self.out(mixed.transpose(1, 2).flatten(2))

    def as_model(self):
        """Batch and length are dynamic, and the mask hides all of the second row."""
        sizes = {0: Dim("batch", max=3), 1: Dim("length", max=80)}
        mask = torch.arange(9) < torch.tensor([[5], [0]])
        return ptekit.Model(self, (torch.randn(2, 9, 32),), {"mask": mask}, {"x": sizes, "mask": sizes})


class Codec(nn.Module):
    """Two methods that share a large layer, and whose own layers fold into constants of the same name."""

    def __init__(self):
        super().__init__()
        self.shared, self.down, self.up = nn.Linear(128, 128), nn.Linear(128, 16), nn.Linear(128, 16)
        self.norm = nn.BatchNorm1d(16)
        self.eval()

    def encode(self, x):
        return self.norm(self.down(self.shared(x).relu()))

    def decode(self, x, *, gain):
        return {"y": self.norm(self.up(self.shared(x).tanh())) * gain}

    def methods(self):
        decode = ptekit.Model(self.decode, (torch.randn(3, 128),), {"gain": torch.randn(16)})
        return {"encode": (self.encode, (torch.randn(2, 128),)), "decode": decode}


def colour_classifier(**overrides):
    """Names the strongest colour of a picture."""
    head = nn.Linear(3, 3)
    head.weight.data, head.bias.data = 20 * torch.eye(3), torch.zeros(3)
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    recipe = ImageRecipe(size=(8, 8), mean=(0.5,) * 3, std=(0.5,) * 3)
    settings = {"args": (torch.randn(1, 3, 8, 8),), "preprocess": recipe, "labels": ["red", "green", "blue"]}
    return ptekit.Model(module, **settings | overrides)


def captured(module, *args, dynamic_shapes=None, **kwargs):
    with torch.no_grad():
        return capture(ptekit.Model(module, args, kwargs, dynamic_shapes))


def on_stock_runtime(program, *inputs):
    loaded = stock_runtime().load_program(program.buffer)
    return loaded.load_method("forward").execute(inputs)


def program_of(pte):
    from executorch.exir._serialize import _deserialize_pte_binary

    return _deserialize_pte_binary(pte).program


def is_in_flatbuffer(pte, content):
    """The extended header gives the flatbuffer's size. A file without one has no segments."""
    return content in (pte[: int.from_bytes(pte[16:24], "little")] if pte[8:12] == b"eh00" else pte)


def reasons(report):
    return {op.operator: op.reason for op in report.delegation.on_cpu}


def without_repair():
    return patch("ptekit.repair.MOST_REPAIRS", 0)


def needs(target):
    return pytest.mark.skipif(bool(target.missing_tools()), reason=target.missing_tools() or "")


with_cuda_toolchain = pytest.mark.skipif(bool(Cuda().missing_sdk()), reason=Cuda().missing_sdk() or "")


def on(*names):
    """Parameters for a test on several targets, each skipped where it is not installed."""
    return [pytest.param(name, marks=needs(find_target(name))) for name in names]


def sqnr_db(expected, actual):
    return float(20 * torch.log10(expected.detach().norm() / (expected.detach() - actual).norm()))


@dataclass(frozen=True)
class Faulty(Xnnpack):
    """XNNPACK, but `fault` names a method below that spoils its outputs."""

    fault: str = ""

    def open(self, binary, method):
        forward, calls = super().open(binary, method), []

        def spoiled(inputs):
            calls.append(inputs)
            return [getattr(self, self.fault)(output, calls) for output in forward(inputs)]

        return spoiled

    def last_channel_is_zero(self, x, calls):
        return x * (torch.arange(x.shape[-1]) < x.shape[-1] - 1)

    def wrong_after_the_example(self, x, calls):
        return x if torch.equal(calls[-1][0], calls[0][0]) else x * 1.1

    def wrong_on_a_repeat(self, x, calls):
        return x * 1.1 if len(calls) > 1 and torch.equal(calls[-1][0], calls[0][0]) else x

    def wrong_at_size_1(self, x, calls):
        return x * 1.1 if len(x) == 1 else x

    def wrong_at_size_64(self, x, calls):
        return x * 1.1 if len(x) == 64 else x

    def wrong_at_inner_sizes(self, x, calls):
        return x if len(x) in (1, 64, len(calls[0][0])) else x * 1.1

    def zeros(self, x, calls):
        return x * 0

    def rolled(self, x, calls):
        return x.roll(1, -1)

    def flattened(self, x, calls):
        return x.flatten()

    def crashes(self, x, calls):
        os.kill(os.getpid(), signal.SIGSEGV)


class CrashingCompiler(Xnnpack):
    def lower(self, programs, options):
        os.abort()


class AllergicCompiler(Xnnpack):
    """Dies on any partition that holds a sigmoid."""

    def lower(self, programs, options):
        from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend

        stock = XnnpackBackend.preprocess

        def preprocess(partition, specs):
            return os.abort() if "aten.sigmoid" in str(partition.graph) else stock(partition, specs)

        with patch.object(XnnpackBackend, "preprocess", preprocess):
            return super().lower(programs, options)


class HangingCompiler(Xnnpack):
    def lower(self, programs, options):
        time.sleep(600)


class StockPartitioner(Xnnpack):
    def lower(self, programs, options):
        with patch("ptekit.upstream.xnnpack.partitioner_configs", return_value=None):
            return super().lower(programs, options)


class StockLayouts(Cuda):
    def lower(self, programs, options):
        with patch.multiple("ptekit.upstream.cuda.building", choose_layouts=id, fusing_into_convolutions=nullcontext):
            return super().lower(programs, options)


class CannotRunHere(Xnnpack):
    name = "faraway"

    def evidence(self):
        return Evidence.SIMULATED

    def open(self, binary, method):
        raise AssertionError("this target's files do not run on the host")


class Unnumbered(Xnnpack):
    """Debug handles differ with the way of lowering, and mean nothing without an ETRecord."""

    def lower(self, programs, options):
        from executorch.exir.passes import DebugHandleGeneratorPass
        from torch.fx.passes.infra.pass_base import PassResult

        with patch.object(DebugHandleGeneratorPass, "call", lambda _, module: PassResult(module, True)):
            return super().lower(programs, options)


class UnnumberedTheLongWay(Unnumbered):
    takes_shortcuts = False


class QnnTheLongWay(Qnn):
    takes_shortcuts = False
