"""`inspect`, `profile`, and the files that take a check to a device."""

import json
import subprocess
import sys
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Codec, Function, convnet, mlp, needs, on_stock_runtime, program_of
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.formats import xnnpack
from ptekit.formats.etdump import read_runs
from ptekit.formats.pte import PteFile
from ptekit.inspection import describe
from ptekit.recheck import write_inputs
from ptekit.runtime import host
from ptekit.targets.qnn import Qnn
from ptekit.tensors import pack
from ptekit.upstream.runtime import stock_runtime


class Uneven(nn.Module):
    """Nearly all of its time is in one layer, and one operator is the CPU's."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 768), nn.Linear(768, 4)
        self.body = nn.Sequential(nn.ReLU(), nn.Linear(768, 768))
        self.total = Function(lambda x: x.cumsum(1))

    def forward(self, x):
        return self.total(self.last(self.body(self.first(x))))


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    sizes = ({0: Dim("rows", min=2, max=80)},)
    program = ptekit.export(Uneven(), (torch.randn(64, 8),), None, sizes, etrecord=True, bundle=True)
    return program, program.save(tmp_path_factory.mktemp("uneven"))


def test_inspect_agrees_with_executorchs_own_reader(uneven):
    program, path = uneven
    about, (plan,) = ptekit.inspect(path), (x for x in program_of(program.buffer).execution_plan if x.name == "forward")
    (method,) = about.methods
    assert [str(x) for x in (*method.inputs, *method.outputs)] == ["x: float32[2..80, 8]", "float32[80, 4] at most"]
    assert about.kernels == tuple(sorted(f"{x.name}.{x.overload}" for x in plan.operators)) == ("aten::cumsum.out",)
    assert (method.delegates[0].id, method.planned_bytes) == ("XnnpackBackend", sum(plan.non_const_buffer_sizes))
    assert about.source.plan == program.plan and about.source.model == "Uneven" and not about.has_state
    assert sum(about.bytes.values()) == about.size_bytes == len(program.buffer)
    assert about.bytes["delegates' weights"] == sum(x.nbytes for x in Uneven().parameters())


def test_inspect_reads_a_foreign_file_with_no_torch(tmp_path):
    from executorch.exir import to_edge

    module = Function(lambda x, n, total: total.add_(x) * n, total=torch.zeros(3))
    edge = to_edge(torch.export.export(module, (torch.ones(3), 2)), constant_methods={"ids": [4, 0], "rate": 0.5})
    (path := tmp_path / "other.pte").write_bytes(edge.to_executorch().buffer)
    script = "import sys, ptekit; print(ptekit.inspect(sys.argv[1]).to_json()); assert 'torch' not in sys.modules"
    about = json.loads(subprocess.run([sys.executable, "-c", script, path], check=True, capture_output=True).stdout)
    assert about["constants"] == {"ids": [4, 0], "rate": 0.5} and about["source"] is None
    assert [x["dtype"] for x in about["methods"][0]["inputs"]] == ["float32", "int"]


def test_a_foreign_file_that_takes_numbers_is_run_and_profiled(tmp_path):
    from executorch.exir import to_edge

    module = Function(lambda x, n, y, gain, is_on: x * n + y * gain if is_on else x)
    args = torch.randn(2, 3), 3, torch.randn(3), 0.1, True
    (path := tmp_path / "other.pte").write_bytes(to_edge(torch.export.export(module, args)).to_executorch().buffer)
    torch.testing.assert_close(ptekit.load(path)(*args), module(*args))
    assert {"aten::mul", "aten::add"} <= {x.name for x in ptekit.profile(path).by_operator}
    with pytest.raises(ptekit.PtekitError):  # The number was built in.
        ptekit.load(path)(args[0], 4, *args[2:])


@pytest.fixture(scope="module")
def small():
    pte = ptekit.export(mlp(), (torch.ones(1, 16),), check=False).buffer
    return pte, host.trace(pte, "forward", pack([torch.ones(1, 16)]))


@given(changes=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=60))
def test_a_damaged_file_is_read_or_refused(small, changes):
    pte, dump = map(bytearray, small)
    for place, byte in changes:
        pte[int(place**3 * len(pte))] = dump[int(place * len(dump))] = byte
    outcomes = []
    for read in (lambda: describe(PteFile(bytes(pte), "it"), "it"), lambda: read_runs(bytes(dump), "it")):
        with suppress(ptekit.PtekitError):
            outcomes.append(read())
    assert all(outcomes)


def test_profile_finds_the_slow_layer_inside_the_delegate(uneven):
    result = ptekit.profile(uneven[1])
    assert result.by_module[0].name == "body.1" and {"first", "last", "total"} <= {x.name for x in result.by_module}
    assert "aten::cumsum" in {x.name for x in result.by_operator} and result.by_operator[0].calls == 3
    for costs in (result.by_delegate, result.by_operator, result.by_module):
        assert sum(x.ms for x in costs) == pytest.approx(sum(x.ms for x in result.by_delegate), abs=1e-3)


def test_a_devices_dump_is_read_on_its_own_clock_and_another_files_refused(uneven, small, tmp_path, cli):
    (dump := tmp_path / "phone.etdump").write_bytes(host.trace(uneven[0].buffer, "forward", pack([torch.ones(9, 8)])))
    result = json.loads(cli("profile", uneven[1], "--etdump", dump, "--ticks-per-ms", 1e3, "--json").stdout)
    assert result["total_ms"] == pytest.approx(1e3 * ptekit.profile(uneven[1], etdump=dump).total_ms, abs=0.1)
    (other := tmp_path / "other.pte").write_bytes(small[0])
    with pytest.raises(ptekit.PtekitError, match="not of this file"):
        ptekit.profile(other, etdump=dump)
    assert cli("inspect", uneven[1], "--kernels").stdout == "aten::cumsum.out\n"


def test_the_numbers_of_xnnpacks_layers_are_its_schemas():
    from importlib.resources import files

    schema = files("executorch.backends.xnnpack.serialization").joinpath("schema.fbs").read_text()
    members = schema.partition("union XNodeUnion {")[2].partition("}")[0].split(",")
    assert {number: members[number - 1].partition(":")[0].strip() for number in xnnpack.LAYERS} == xnnpack.LAYERS


@needs(Qnn())
def test_an_emulator_is_never_timed(tmp_path):
    path = ptekit.export(mlp(), (torch.ones(1, 16),), target="qnn:SM8650", check=False).save(tmp_path)
    assert ptekit.inspect(path).methods[0].delegates[0].id == "QnnBackend"
    with pytest.raises(ptekit.PtekitError, match="emulator's cycles"):
        ptekit.profile(path)


def verify_bundle(content, method, case):
    stock_runtime()
    from executorch.extension.pybindings import portable_lib

    return portable_lib._load_bundled_program_from_buffer(content).verify_result_with_bundled_expected_output(
        method, case
    )


def test_executorchs_own_loader_verifies_a_bundle(uneven):
    content, cases = uneven[0].companions[".bpte"], uneven[0].report.check.inputs_run
    assert len({tuple(verify_bundle(content, "forward", case)[0].shape) for case in range(cases)}) > 3
    weights = max(PteFile(uneven[0].buffer, "it").spans()["delegates' weights"], key=lambda span: span[1] - span[0])
    start, end = (content.index(uneven[0].buffer) + place for place in weights)
    with pytest.raises(RuntimeError):
        verify_bundle(content[:start] + bytes(end - start) + content[end:], "forward", 0)
    several = ptekit.export(Codec().methods(), bundle=True).companions[".bpte"]
    assert [verify_bundle(several, name, 1)[0].shape[0] for name in ("encode", "decode")] == [2, 3]


@pytest.mark.parametrize("name", ["output_{}_0.raw", "output_{}-0.bin"])
def test_outputs_that_are_brought_back_are_judged(tmp_path, name):
    data, is_integer = list(torch.randn(16, 1, 3, 8, 8)), name.endswith("bin")
    options = {"precision": "int8", "data": data, "quantized_io": True} if is_integer else {}
    program = ptekit.export(convnet(), (data[0],), **options)
    write_inputs(path := program.save(tmp_path), folder := tmp_path / "device")
    for case, line in enumerate(lines := (folder / "input_list.txt").read_text().splitlines()):
        x = torch.from_numpy(np.fromfile(folder / line, np.int8 if is_integer else np.float32)).reshape(1, 3, 8, 8)
        on_stock_runtime(program, x)[0].numpy().tofile(folder / name.format(case))
    report = ptekit.check(path, outputs=folder)
    assert (report.evidence, report.inputs_run) == ("ran", len(lines)) and "wherever you ran it" in str(report)
    (last := folder / name.format(len(lines) - 1)).write_bytes(bytes(last.stat().st_size))
    with pytest.raises(ptekit.CheckError):
        ptekit.check(path, outputs=folder)
    last.write_bytes(b"x")
    with pytest.raises(ptekit.PtekitError, match="has 1 bytes"):
        ptekit.check(path, outputs=folder)


def test_raw_files_take_only_the_largest_shapes_and_state_only_its_first_call(uneven, tmp_path):
    assert [x.stat().st_size for x in write_inputs(uneven[1], tmp_path)[:-1]] == [80 * 8 * 4]
    counter = Function(lambda x, total: total.add_(x) * 1, total=torch.zeros(2))
    assert len(write_inputs(ptekit.export(counter, (torch.ones(2),)).save(tmp_path), tmp_path / "counter")) == 2


def test_only_rounding_may_differ_on_a_device_although_the_golden_inputs_lie_outside_the_ranges(tmp_path):
    data = list(torch.rand(64, 1, 16))
    path = ptekit.export(mlp(), (4 * torch.randn(1, 16),), precision="int8", data=data).save(tmp_path)
    assert ptekit.check(path).outputs[0].sqnr_db < 6
    inputs = [torch.from_file(str(x), size=16).reshape(1, 16) for x in write_inputs(path, tmp_path)[:-1]]
    outputs = torch.stack([*map(ptekit.load(path), inputs)])

    def check(on_device):
        for case, output in enumerate(on_device):
            output.numpy().tofile(tmp_path / f"output_{case}_0.raw")
        return ptekit.check(path, outputs=tmp_path)

    step = (outputs.max() - outputs.min()) / 255
    assert check(outputs + step * torch.randint(-1, 2, outputs.shape)).passed
    for gain in (0, 0.5, 0.8):
        with pytest.raises(ptekit.CheckError, match="against what the file gave at export"):
            check(gain * outputs)


def test_a_record_that_another_export_left_is_not_used(uneven, small, tmp_path):
    (path := tmp_path / "m.pte").write_bytes(small[0])
    (record := path.with_suffix(".etrecord")).write_bytes(uneven[1].with_suffix(".etrecord").read_bytes())
    assert not ptekit.profile(path).by_module
    with pytest.raises(ptekit.PtekitError, match="of another export"):
        ptekit.profile(path, etrecord=record)


def test_inspect_sees_a_stock_files_state_layout_and_outside_weights():
    from executorch.exir import ExecutorchBackendConfig, to_edge

    class Summing(nn.Conv2d):
        def forward(self, x):
            return self.total.add_(super().forward(x).sum()) * 2

    (module := Summing(3, 4, 1)).register_buffer("total", torch.zeros(()))
    x = torch.ones(1, 3, 2, 2).to(memory_format=torch.channels_last)
    edge = to_edge(torch.export.export(module.requires_grad_(False), (x,)), constant_methods={"name": "net"})
    about = describe(PteFile(edge.to_executorch(ExecutorchBackendConfig(external_constants=True)).buffer, ""), "")
    assert (about.has_state, about.constants, about.external_tensors >= 2) == (True, {"name": "net"}, True)
    assert str(about.methods[0].inputs[0]) == "float32[1, 3, 2, 2] in dim order [0, 2, 3, 1]"


def test_a_modules_name_may_hold_a_comma(tmp_path):
    module = nn.Sequential(OrderedDict({"a,b;c": nn.Linear(4, 4)}))
    path = ptekit.export(module, (torch.ones(1, 4),), etrecord=True).save(tmp_path)
    assert [cost.name for cost in ptekit.profile(path).by_module] == ["a_b_c"]
