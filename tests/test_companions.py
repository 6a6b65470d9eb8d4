"""The options that shape the file, and the files beside it."""

import json

import pytest
import torch
from support import Function, convnet, is_in_flatbuffer, mlp, on, on_stock_runtime, sqnr_db
from torch import nn

import ptekit
from ptekit.report import Report
from ptekit.upstream.runtime import stock_runtime
from ptekit.worker import shared_worker


def record_etdump(target, pte, folder):
    """In the worker, which has the target's libraries."""
    target.start()
    program = stock_runtime().load_program(pte, enable_etdump=True, debug_buffer_size=1 << 20)
    program.load_method("forward").execute([torch.randn(1, 3, 8, 8)])
    program.write_etdump_result_to_file(f"{folder}/run.etdump", f"{folder}/debug.bin")


@pytest.mark.parametrize("target", on("xnnpack", "qnn:SM8650"))
def test_the_inspector_joins_the_etrecord_with_an_etdump(tmp_path, target):
    from executorch.devtools import Inspector

    from ptekit.targets import find_target

    program = ptekit.export(convnet(), (torch.randn(1, 3, 8, 8),), target=target, etrecord=True, keep_on_cpu="2")
    program.save(tmp_path / "m.pte")
    shared_worker().call("profiling", record_etdump, find_target(target), program.buffer, str(tmp_path))
    inspector = Inspector(etdump_path=str(tmp_path / "run.etdump"), etrecord=str(tmp_path / "m.etrecord"))
    events = [event for block in inspector.event_blocks for event in block.events]
    assert any("relu" in str(event.op_types) and "ReLU" in str(event.module_hierarchy) for event in events)


@pytest.mark.parametrize("target", on("xnnpack", "qnn:SM8650"))
@pytest.mark.parametrize("inline", [False, True])
def test_delegates_are_dumped_and_inlined(target, inline):
    options = {"target": target, "keep_on_cpu": "1", "dump_delegates": True, "inline_delegates": inline}
    program = ptekit.export(mlp(), (torch.randn(1, 16),), **options)
    for dump in (program.companions[".delegate0.bin"], program.companions[".delegate1.bin"]):
        assert dump in program.buffer and is_in_flatbuffer(program.buffer, dump) == inline


@pytest.mark.parametrize(("bare", "keep"), [(False, ()), (True, ("0", "5"))])
def test_quantized_io_on_the_stock_runtime(tmp_path, bare, keep):
    model, (x, *data) = convnet(), torch.randn(17, 1, 3, 8, 8)
    program = ptekit.export(model, (x,), precision="int8", data=data, quantized_io=True, bare=bare, keep_on_cpu=keep)
    stock = stock_runtime().load_program(program.buffer)
    keys = "input0_scale", "input0_zp", "output0_scale", "output0_zp"
    scale, zero, out_scale, out_zero = (stock.load_method(key).execute([])[0] for key in keys)
    steps = (x / scale + zero).round().clamp(-128, 127).to(torch.int8)
    (result,) = on_stock_runtime(program, steps)
    assert result.dtype == torch.int8 and sqnr_db(model(x), (result.float() - out_zero) * out_scale) > 25
    assert Report.from_json(program.report.to_json()).quantized_io.inputs[0].scale == scale
    loaded = ptekit.load(path := program.save(tmp_path))
    assert torch.equal(loaded(steps), result) and sqnr_db(model(x), loaded(x)) > 25
    with pytest.raises(ptekit.PtekitError, match="do not fit"):
        loaded(torch.full(x.shape, 200, dtype=torch.uint8))
    assert ptekit.check(path).passed and ptekit.check(path, model, (x,), data=data, precision="int8").passed


@pytest.mark.parametrize("target", on("xnnpack", "qnn:SM8650", "neutron:imxrt700", "ethos-u:u55-128"))
def test_quantized_io_with_several_ends(target):
    model = Function(lambda x, y, a, b, c: (a(x) + b(y), c(x).relu()), **{name: nn.Linear(8, 8) for name in "abc"})
    data = [(torch.randn(2, 8), 3 * torch.randn(2, 8)) for _ in range(16)]
    options = {"target": target, "precision": "int8", "data": data, "quantized_io": True, "dry_run": True}
    report = ptekit.export(model, data[0], **options).report
    scales = report.quantized_io
    assert report.check.passed and scales.inputs[1].scale > 2 * scales.inputs[0].scale and len(scales.outputs) == 2
    assert report.delegation.on_cpu == ()


def test_quantized_io_leaves_integers_and_state_alone():
    def step(ids, x, table, layer, total):
        total.add_(1)
        return layer(table(ids) + x), ids + total

    model = Function(step, table=nn.Embedding(9, 8), layer=nn.Linear(8, 8), total=torch.zeros(1, dtype=torch.long))
    data = [(torch.randint(9, (4,)), torch.randn(4, 8)) for _ in range(16)]
    scales = ptekit.export(model, data[0], precision="int8", data=data, quantized_io=True).report.quantized_io
    assert (list(scales.inputs), list(scales.outputs)) == ([1], [0])


@pytest.mark.parametrize("target", on("qnn:SM8650"))
def test_quantized_io_on_qnn_has_16_bits_and_needs_its_ends_there(target):
    model, data = convnet(), list(torch.randn(8, 1, 3, 8, 8))
    options = {"target": target, "precision": "a16w8", "data": data, "quantized_io": True}
    loaded = ptekit.load(ptekit.export(model, (data[0],), **options))
    assert loaded(*loaded.method().integer_io.encode(data[:1])).dtype == torch.uint16
    with pytest.raises(ptekit.PtekitError, match="first and last operations on the NPU"):
        ptekit.export(model, (data[0],), keep_on_cpu="0", **options)


def test_quantized_io_needs_fixed_ranges():
    with pytest.raises(ptekit.PtekitError, match="needs fixed ranges"):
        ptekit.export(mlp(), (torch.randn(1, 16),), precision="int8-dynamic", quantized_io=True)


def test_a_dry_run_that_misses_its_gate_exits_0_and_writes_no_program(cli, tmp_path):
    (tmp_path / "linear.pte").write_bytes(b"older")
    options = "-p", "int8-dynamic", "--min-sqnr", "99", "--dry-run", "--save-plan", "--json"
    done = cli("export", "example:linear", *options, "--report", "why.html")
    report = json.loads(done.stdout)
    assert (done.returncode, report["file"], report["dry_run"], report["check"]["passed"]) == (0, None, True, False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["linear.plan.json", "linear.pte", "why.html"]
    assert "needs 99" in (tmp_path / "why.html").read_text()
    assert (tmp_path / "linear.pte").read_bytes() == b"older" and report["size_bytes"] > 0
