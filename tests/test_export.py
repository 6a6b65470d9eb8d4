"""The promises of ptekit.export, judged on the stock runtime."""

import logging
import os
import random
import threading
from collections import defaultdict, namedtuple
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Function, convnet, mlp, on_stock_runtime, sqnr_db
from torch import nn
from torch.export import Dim

import ptekit


@pytest.mark.parametrize(
    ("target", "precision", "least_db"),
    [
        ("xnnpack", "fp32", 100),
        ("xnnpack", "fp16", 40),
        ("xnnpack", "int8", 25),
        ("xnnpack", "int8-dynamic", 30),
        ("portable", "fp32", 100),
        ("portable", "fp16", 40),
    ],
)
def test_every_precision_gives_a_right_file(target, precision, least_db):
    model, (example, unseen, *data) = convnet(), torch.randn(18, 1, 3, 8, 8)
    program = ptekit.export(model, (example,), target=target, precision=precision, data=data)
    (output,) = on_stock_runtime(program, unseen)
    assert output.dtype == torch.float32
    assert sqnr_db(model(unseen), output) > least_db
    assert program.report.evidence == "ran"
    assert (program.report.delegation.partitions > 0) == (target == "xnnpack")


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.55), ("int8", 0.35), ("int8-dynamic", 0.35)])
def test_narrow_precisions_shrink_the_file(precision, share):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(256, 128))
    data = list(torch.randn(4, 1, 64, 4, 4))
    program = ptekit.export(model, (data[0],), precision=precision, data=data, bare=True)
    assert len(program.buffer) < share * sum(weight.nbytes for weight in model.parameters())


@dataclass
class Result:
    total: torch.Tensor
    parts: dict


Pair = namedtuple("Pair", "left right")


class Mixed(nn.Module):
    def forward(self, x, pair, flip=False, *, scale, extra):
        x = -x if flip else x
        return Result(x * scale + extra["b"], {"sum": pair.left + 2 * pair.right, "none": None, "a": extra["a"] + 1})


def test_inputs_and_outputs_are_the_tensor_leaves_in_order():
    x, left, right, scale, a, b = torch.randn(6, 3)
    kwargs = {"extra": {"b": b, "a": a}, "flip": True, "scale": scale}
    program = ptekit.export(Mixed(), (x, Pair(left, right)), kwargs)
    outputs = on_stock_runtime(program, x, left, right, b, a, scale)
    torch.testing.assert_close(outputs, [-x * scale + b, left + 2 * right, a + 1])

    loaded = ptekit.load(program.buffer)
    result = loaded(x, scale=scale.double(), extra={"a": a.numpy(), "b": b}, pair=Pair(left, right))
    torch.testing.assert_close(result.total, outputs[0])
    torch.testing.assert_close(result[1]["a"], a + 1)
    assert result.parts["none"] is None
    with pytest.raises(ptekit.PtekitError, match="flip was fixed to True"):
        loaded(x, Pair(left, right), **kwargs | {"flip": False})
    with pytest.raises(ptekit.PtekitError, match="no input mask"):
        loaded(x, Pair(left, right), **kwargs, mask=x)
    with pytest.raises(ptekit.PtekitError, match=r"x has the shape \[4\]"):
        loaded(torch.randn(4), Pair(left, right), **kwargs)
    with pytest.raises(ptekit.PtekitError, match="x is uint8"):
        loaded(x.byte(), Pair(left, right), **kwargs)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x, gain=2, mask=None):
        return self.linear(x * mask) * gain


N = Dim("n", max=9)


@pytest.mark.parametrize(
    "dynamic_shapes",
    [
        ({0: N}, None, {0: N}),
        {"x": {0: N}, "mask": (N, None)},
        {"mask": {-2: Dim.AUTO(max=9)}, "x": {0: Dim.DYNAMIC(max=9), 1: Dim.STATIC}},
    ],
)
def test_dynamic_shapes_by_position_or_name_from_an_example_of_one(dynamic_shapes):
    model = Masked()
    program = ptekit.export(model, (torch.randn(1, 4),), {"mask": torch.rand(1, 1), "gain": 3}, dynamic_shapes)
    assert program.report.inputs == ("x: float32[1..9, 4]", "mask: float32[1..9, 1]")
    for rows in (1, 5, 9):
        x, mask = torch.randn(rows, 4), torch.rand(rows, 1)
        torch.testing.assert_close(on_stock_runtime(program, x, mask)[0], model(x, 3, mask))


def test_derived_sizes_are_kept_in_step():
    program = ptekit.export(
        Function(lambda a, b: a[::2] + b), (torch.randn(8), torch.randn(4)), dynamic_shapes=({0: 2 * N}, {0: N})
    )
    loaded = ptekit.load(program.buffer)
    assert loaded(torch.ones(18), torch.ones(9)).tolist() == [2] * 9
    with pytest.raises(ptekit.PtekitError, match="does not match"):
        loaded(torch.ones(18), torch.ones(8))


@pytest.mark.parametrize(
    ("dynamic_shapes", "message"),
    [
        (({0: Dim("n")},), "no maximum"),
        ({"inpt": {0: N}}, "Nearest: input"),
        (({5: N},), "has 2 axes"),
        ((None, None), "2 entries"),
        (({1: Dim("width", max=20)},), "turns a dynamic size into a constant"),
    ],
)
def test_bad_dynamic_shapes_are_explained(dynamic_shapes, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.export(mlp(), (torch.randn(2, 16),), dynamic_shapes=dynamic_shapes)


def test_strides_and_aliasing_of_the_example_do_not_reach_the_file():
    example = torch.randn(4, 4).t()
    model = Function(lambda a, b, linear: linear(a) - b, linear=nn.Linear(4, 4))
    a, b = torch.randn(2, 4, 4)
    torch.testing.assert_close(on_stock_runtime(ptekit.export(model, (example, example)), a, b)[0], model(a, b))


def test_a_mutated_input_adds_no_output_and_spares_the_example():
    example = torch.ones(3)
    program = ptekit.export(Function(lambda x: x.mul_(2) + 1), (example,))
    assert [output.tolist() for output in on_stock_runtime(program, torch.ones(3))] == [[3, 3, 3]]
    assert example.tolist() == [1, 1, 1]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8-dynamic"])
def test_state_starts_from_the_modules_own_and_carries_over(precision):
    linear = nn.Linear(3, 3)
    model = Function(lambda x, total, linear: total.add_(linear(x)) * 1, total=torch.full((3,), 5.0), linear=linear)
    x = torch.randn(3)
    loaded = ptekit.load(ptekit.export(model, (x,), precision=precision).buffer)
    assert model.total.tolist() == [5, 5, 5]
    for _ in range(3):
        assert sqnr_db(model(x), loaded(x)) > 35


def test_the_callers_module_and_process_are_as_they_were(capfd):
    model = nn.Sequential(convnet(), nn.Dropout(0.5)).train()
    model[0][0].eval()
    model.lock = threading.Lock()
    data = list(torch.randn(4, 1, 3, 8, 8))
    weights = {name: x.clone() for name, x in model.state_dict().items()}

    def snapshot():
        return (
            [(id(part), part.training, sorted(vars(part))) for part in model.modules()],
            [(id(x), x.requires_grad) for x in (*model.parameters(), *model.buffers())],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),  # noqa: NPY002
            (logging.root.level, logging.root.handlers[:], logging.root.manager.disable),
            (dict(os.environ), torch.is_grad_enabled()),
        )

    before = snapshot()
    program = ptekit.export(model, (data[0],), precision="int8", data=data)
    assert snapshot() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert capfd.readouterr() == ("", "")
    assert sqnr_db(model.eval()(data[1]), on_stock_runtime(program, data[1])[0]) > 25


def test_the_callers_data_never_travels_in_the_file():
    example, *data = torch.randn(4, 1, 16)
    program = ptekit.export(mlp(), (example,), precision="int8", data=data)
    assert not any(x.numpy().tobytes() in program.buffer for x in (example, *data))
    assert ptekit.load(program.buffer).method().example()[0].shape == (1, 16)


def test_a_models_own_example_travels_unless_bare():
    model = ptekit.Model(mlp(), (torch.randn(1, 16),), labels=list("abcdefgh"))
    loaded, bare = (ptekit.load(ptekit.export(model, bare=bare).buffer).method() for bare in (False, True))
    assert torch.equal(loaded.example()[0], model.args[0])
    assert loaded.metadata.labels == tuple("abcdefgh")
    assert bare.metadata is None and b"ptekit" not in bare.binary.pte
    assert torch.equal(bare(*model.args), loaded(*model.args))


def test_the_report_names_what_stayed_on_the_cpu_and_survives_json():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(0), nn.LayerNorm((3, 4)))
    report = ptekit.export(model, (torch.randn(3, 4),)).report
    on_cpu = {operator.operator: operator for operator in report.delegation.on_cpu}
    assert "last dim" in on_cpu["aten::_softmax"].reason
    assert on_cpu["aten::native_layer_norm"].first_in == "2"
    assert report.delegation.share == pytest.approx(1 / 3)
    assert ptekit.Report.from_json(report.to_json()) == report
    assert "1 x aten::_softmax" in str(report)


def test_an_experts_quantizer_and_compile_specs_are_used():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    model, data = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), list(torch.randn(4, 1, 256))
    quantizer = xnnpack.XNNPACKQuantizer().set_module_name("1", xnnpack.get_symmetric_quantization_config())
    specs = [CompileSpec("own_key", b"own value")]
    program = ptekit.export(model, (data[0],), precision="int8", data=data, quantizer=quantizer, compile_specs=specs)
    assert 5 < len(program.buffer) / 256**2 < 5.5  # One layer in float32 and one in int8.
    assert b"own value" in program.buffer


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp(), {"precision": "int8"}, "Pass --data"),
        (mlp(), {"precision": "int8", "data": []}, "no samples"),
        (mlp(), {"precision": "int9"}, "Nearest: int8"),
        (mlp(), {"precision": "int8", "target": "portable"}, "Targets that have int8: xnnpack"),
        (mlp(), {"target": "xnpack"}, "Nearest: xnnpack"),
        (mlp(), {"max_drop": -1}, "--max-drop"),
        (nn.Linear(5, 5), {}, "does not run on its example"),
        (nn.Tanh(), {"precision": "int8-dynamic"}, "no operation"),
        (Function(lambda x: x if x.sum() > 0 else -x), {}, r"test_export.py:\d+"),
        (Function(lambda x: x.lgamma()), {"check": False}, "no kernel for aten::lgamma"),
        (Function(lambda x: None), {}, "returns no tensor"),
        (len, {}, "cannot export a builtin"),
    ],
)
def test_refusals_name_the_cause(model, options, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.export(model, (torch.randn(1, 16),), **options)


def test_the_public_names():
    names = {"CheckError", "Model", "Plan", "Program", "PtekitError", "Report", "Target", "check", "export", "load"}
    assert {name for name in ptekit.__all__ if callable(getattr(ptekit, name))} == names | {
        "prepare_qat",
        "inspect",
        "profile",
        "build",
    }


def test_a_model_that_writes_into_its_parameters_or_helpers_is_spared():
    def clamping(x, linear):
        linear.weight.data.clamp_(-0.01, 0.01)
        return linear(x)

    model = Function(clamping, linear=nn.Linear(4, 4))
    weight = model.linear.weight.detach().clone()
    with suppress(ptekit.PtekitError):
        ptekit.export(model, (torch.randn(1, 4),))
    assert torch.equal(model.linear.weight, weight)

    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache, self.seen = SimpleNamespace(table=None), defaultdict(list)

        def forward(self, x):
            if self.cache.table is None:
                self.cache.table = torch.arange(4.0).sin()
            self.seen["sizes"].append(len(x))
            return x + self.cache.table

    model = Caching()
    ptekit.export(model, (torch.randn(4),))
    assert (model.cache.table, model.seen) == (None, {})


def test_plain_arguments_are_remembered_without_their_text():
    program = ptekit.export(Function(lambda x, about: x + 1), (torch.arange(3, dtype=torch.uint8), "a private name"))
    assert b"private" not in program.buffer
    loaded = ptekit.load(program)
    assert loaded(torch.tensor([1, 2, 3]), "a private name").tolist() == [2, 3, 4]
    with pytest.raises(ptekit.PtekitError, match="was fixed"):
        loaded(torch.tensor([1, 2, 3]), "another name")
    with pytest.raises(ptekit.PtekitError, match="do not fit"):
        loaded(torch.tensor([1, 2, 300]))


def test_the_report_says_what_the_file_lacks():
    counting = ptekit.export(Function(lambda x: (x + 1, x.shape[0])), (torch.ones(3),), dynamic_shapes=({0: N},))
    assert "not in the file" in counting.report.notes[0]
    lookup = Function(lambda ids, table, head: head(table[ids]), table=torch.randn(5000, 16), head=nn.Linear(16, 16))
    assert "hardly smaller" in ptekit.export(lookup, (torch.arange(9),), precision="int8-dynamic").report.notes[0]


def test_transposed_convolutions_in_half_precision():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 4, 2, 2)), torch.randn(1, 4, 8, 8)
    assert sqnr_db(model(x), on_stock_runtime(ptekit.export(model, (x,), precision=torch.float16), x)[0]) > 50


def test_a_copy_of_state_keeps_the_value_from_before_the_update():
    def delay(x, line):
        oldest = line[0].clone()
        line.copy_(torch.cat([line[1:], x[None]]))
        return oldest

    loaded = ptekit.load(ptekit.export(Function(delay, line=torch.zeros(2, 3)), (torch.randn(3),)))
    assert [int(loaded(torch.full((3,), 1.0 * n))[0]) for n in (1, 2, 3, 4)] == [0, 0, 1, 2]


def test_int8_with_a_dynamic_batch():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1))
    data = list(torch.randn(8, 2, 3, 8, 8))
    program = ptekit.export(model, (data[0],), dynamic_shapes=({0: N},), precision="int8", data=data)
    x = torch.randn(9, 3, 8, 8)
    assert sqnr_db(model(x), on_stock_runtime(program, x)[0]) > 25
