"""Programs with several methods."""

import json

import pytest
import torch
from support import Codec, Faulty, Function, mlp, reasons, sqnr_db

import ptekit
from ptekit.targets.xnnpack import Xnnpack
from ptekit.upstream.runtime import stock_runtime


@pytest.mark.parametrize("target", ["xnnpack", "portable"])
def test_each_method_runs_and_the_weights_are_stored_once(target, tmp_path):
    module, x, gain = Codec(), torch.randn(3, 128), torch.randn(16)
    program = ptekit.export(module.methods(), target=target)
    assert len(program.buffer) < 2 * module.shared.weight.nbytes
    stock = stock_runtime().load_program(program.buffer)
    torch.testing.assert_close(stock.load_method("encode").execute([x[:2]])[0], module.encode(x[:2]))
    loaded = ptekit.load(path := program.save(tmp_path))
    torch.testing.assert_close(loaded.decode(x, gain=gain), module.decode(x, gain=gain))
    assert (
        ptekit.check(path).methods.keys() == ptekit.check(path, module.methods()).methods.keys() == {"encode", "decode"}
    )
    assert "decode(gain: float32[16])" in program.report.inputs and "decode: y: " in str(program.report)
    assert ptekit.Report.from_json(program.report.to_json()) == program.report
    with pytest.raises(ptekit.PtekitError, match=r"no method named forward.*decode, encode"):
        loaded(x)


def test_a_failure_names_its_method():
    methods = {"big": (mlp(), (torch.randn(2, 16),)), "small": (mlp(), (torch.randn(1, 16),))}
    with pytest.raises(ptekit.CheckError) as caught:
        ptekit.export(methods, target=Faulty(fault="wrong_at_size_1"))
    assert caught.value.check.failures[-1].startswith("small: ") and caught.value.check.methods["big"].passed


def test_each_method_has_its_own_data_and_its_own_place_in_the_plan():
    module, gain = Codec(), torch.ones(16)
    data = {"encode": list(torch.randn(8, 2, 128)), "decode": [{"x": x, "gain": gain} for x in torch.randn(8, 3, 128)]}
    program = ptekit.export(module.methods(), precision="int8", data=data, keep_on_cpu="aten::tanh")
    assert [(kept.method, kept.operator) for kept in program.plan.keep_on_cpu] == [("decode", "aten::tanh")]
    assert 20 < sqnr_db(module.encode(data["encode"][0]), ptekit.load(program).encode(data["encode"][0])) < 60
    replayed = ptekit.export(module.methods(), data=data, plan=program.plan)
    assert reasons(replayed.report)["aten::tanh"] == "kept there on request"


def test_a_factory_returns_methods(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "def both():\n"
        "    x = (torch.ones(1, 2),)\n"
        "    return {'forward': (torch.nn.ReLU(), x), 'squash': (torch.nn.Softmax(1), x)}\n"
    )
    assert cli("export", "net.py:both").returncode == 0
    (result,) = json.loads(cli("run", "both.pte", "--method", "squash", "--json").stdout)["results"]
    assert sum(result["outputs"][0]["values"]) == pytest.approx(1)


X = (torch.ones(1, 16),)
COUNTER = Function(lambda x, total: total.add_(x) * 1, total=torch.zeros(1, 16))


class Unshared(Xnnpack):
    shares_state = False


class Memory(torch.nn.Module):
    """`store` writes a buffer, an attribute and a count, which `fetch` only reads."""

    def __init__(self):
        super().__init__()
        self.layer, self.last, self.count = torch.nn.Linear(16, 16), torch.ones(1, 16), 1
        self.register_buffer("total", torch.full((1, 16), 0.5))

    def store(self, x):
        self.total += self.layer(x)
        self.last, self.count = x.tanh(), self.count + 1
        return x * 2

    def fetch(self, x):
        return self.layer(self.total * 2) / self.count + self.last * x

    def methods(self):
        return {"fetch": (self.fetch, (torch.randn(1, 16),)), "store": (self.store, (torch.randn(1, 16),))}


@pytest.mark.parametrize("options", [{}, {"target": "portable", "bare": True}, {"precision": "int8-dynamic"}])
def test_methods_share_state_and_unrelated_state_stays_apart(options, tmp_path):
    module, other = Memory(), Function(lambda x, total: total.add_(x) * 1, total=torch.zeros(1, 16))
    methods = module.methods() | {"add": (other, X)}
    path = ptekit.export(methods, **options).save(tmp_path)
    assert ptekit.check(path).passed and module.count == 1
    loaded, eager = ptekit.load(path), {"store": module.store, "fetch": module.fetch, "add": other}
    with torch.no_grad():
        for name in ("store", "fetch", "add", "store", "store", "add", "fetch", "fetch"):
            x = torch.randn(1, 16)
            assert sqnr_db(eager[name](x), loaded.method(name)(x)) > (30 if "precision" in options else 90)


@pytest.mark.parametrize("is_one_method", [False, True])
def test_state_that_is_read_through_a_view_is_refused(is_one_method):
    class Viewed(Memory):
        def __init__(self):
            super().__init__()
            self.row = self.total[0]

        def fetch(self, x):
            return x + self.row

        def forward(self, x):
            return self.store(x) + self.fetch(x)

    with pytest.raises(ptekit.CheckError, match="views of one"):
        ptekit.export(Viewed(), X) if is_one_method else ptekit.export(Viewed().methods())


def test_state_that_a_program_cannot_share_is_refused():
    class Growing(Memory):
        history = ()

        def store(self, x):
            self.history = (*self.history, x)
            return x * 2

        def fetch(self, x):
            return x + sum(self.history)

    with pytest.raises(ptekit.CheckError, match=r"called in turn(.|\n)*changes history"):
        ptekit.export(Growing().methods())


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ({}, {}, "is empty"),
        ({"not a name": (mlp(), X)}, {}, "cannot name a method"),
        ({"a": mlp()}, {}, r"Give \(module, args\)"),
        ({"a": (mlp(), X)}, {"args": X}, "each brings its own inputs"),
        ({"a": (mlp(), X), "b": (COUNTER, X)}, {"target": Unshared()}, "b updates a buffer"),
        ({"a": (mlp(), X), "b": (mlp(), X)}, {"data": [X]}, "keys among a, b"),
        ({"a": (mlp(), X)}, {"target": "neuropilot:mt6991", "dry_run": True}, "has one method"),
    ],
)
def test_what_cannot_be_one_program_is_refused(methods, options, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.export(methods, **options)
