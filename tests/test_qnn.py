import os
import sys
from unittest.mock import patch

import pytest
import torch
from support import Function, colour_classifier, convnet, mlp, needs, reasons, sqnr_db, without_repair
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.targets.qnn import Qnn

TARGET = "qnn:SM8650"
pytestmark = needs(Qnn())


def export(model, shape, precision, **options):
    data = list(torch.randn(24, *shape, generator=torch.Generator().manual_seed(0)))
    return ptekit.export(model, (data[0],), **{"target": TARGET, "precision": precision, "data": data} | options)


def db(program):
    return program.report.check.outputs[0].sqnr_db


@pytest.mark.parametrize(("precision", "least_db"), [(None, 45), ("int8", 25)])
def test_qnn_compiles_and_runs_on_the_emulator(tmp_path, capfd, precision, least_db):
    model, (unseen, *data) = convnet(), torch.randn(13, 1, 3, 8, 8)
    environment = dict(os.environ)
    program = ptekit.export(model, (data[0],), target="qnn:sm8650", precision=precision, data=data, bare=True)
    assert (dict(os.environ), capfd.readouterr()) == (environment, ("", ""))
    report = program.report
    assert (report.target, report.precision) == ("qnn:SM8650", precision or "fp16")
    assert (report.evidence, report.check.latency, report.check.inputs_run) == ("emulated", None, 5 + 8)
    assert (report.delegation.partitions, report.delegation.on_cpu) == (1, ())
    path = program.save(tmp_path)
    assert sqnr_db(model(unseen), ptekit.load(path)(unseen)) > least_db
    assert ptekit.check(path).evidence == "emulated"


def test_simulation_covers_the_samples_that_the_emulator_does_not(photos):
    report = ptekit.export(colour_classifier(), target="qnn:SM8650", precision="int8", data=photos).report
    assert [(a.evidence, a.samples, a.after) for a in report.check.accuracy] == [
        ("emulated", 8, 100),
        ("simulated", 36, 100),
    ]


def test_qnn_refuses_what_the_chip_cannot_do():
    with pytest.raises(ptekit.PtekitError, match="needs fixed shapes"):
        ptekit.export(mlp(), (torch.randn(2, 16),), dynamic_shapes=({0: Dim("n", max=4)},), target="qnn:SM8650")
    with pytest.raises(ptekit.PtekitError, match=r"does not offer fp16. Use one of a16w8, int8"):
        ptekit.export(mlp(), (torch.randn(2, 16),), target="qnn:SM8350", precision="fp16")
    for chip, precision in [("SM7675", "fp16a8w"), ("SM8450", "16a16w"), ("SM8350", "16a4w_block")]:
        with pytest.raises(ptekit.PtekitError, match="does not offer"):
            ptekit.export("never/loaded", target=f"qnn:{chip}", precision=precision)


def test_a_file_that_is_qnn_in_name_only_is_refused(monkeypatch):
    monkeypatch.setattr("ptekit.targets.qnn._CHIPS_WITHOUT_FP16", ())  # QNN itself then declines every operation.
    with pytest.raises(ptekit.PtekitError, match="none of the operations"):
        ptekit.export(Function(torch.relu), (torch.randn(4),), target="qnn:SM8635")


def test_missing_qnn_libraries_are_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert "Point QNN_SDK_ROOT" in Qnn().missing_tools()
    monkeypatch.delenv("QNN_SDK_ROOT")
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(ptekit.PtekitError, match="pip install onnxruntime-qnn"):
        ptekit.export(mlp(), (torch.randn(2, 16),), target="qnn:SM8650")


@pytest.mark.parametrize(
    ("precision", "least_db"),
    [("16a16w", 55), ("fp16a8w", 40), ("16a8w", 38), ("16a4w_block", 15), ("16a4w", 15), ("8a4w", 15), ("16a2w", 2)],
)
def test_every_type_runs_wholly_on_the_npu(precision, least_db):
    layers = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 12, 1), nn.Flatten(), nn.Linear(48, 32), nn.Linear(32, 32)
    program = export(nn.Sequential(*layers), (1, 3, 4, 4), precision, min_sqnr=least_db)
    assert (program.report.delegation.on_cpu, program.report.evidence) == ((), "emulated")


def test_blocks_are_more_exact_than_channels_where_weights_differ_along_a_row(monkeypatch):
    monkeypatch.setattr("ptekit.precision.Precision.weight_bits", None)  # Both round to the nearest step.
    layer = nn.Linear(128, 16)
    layer.weight.data[:, :32] *= 6
    block, channel = (db(export(layer, (2, 128), precision, min_sqnr=0)) for precision in ("a16w4-block", "a16w4"))
    assert block > channel + 2
    assert export(layer, (2, 128), "a16w4-block", min_sqnr=0).report.check.outputs[0].simulation_db > 55


@pytest.mark.parametrize("chip", ["SM8450", "SM8650"])
def test_blocks_keep_their_bias_in_every_compile(chip):
    for _ in range(4):
        program = export(nn.Linear(256, 64), (2, 256), "a16w4-block", target=f"qnn:{chip}", check_samples=1)
        assert program.report.check.outputs[0].simulation_db > 50


def stock_quantizer(dtype):
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from torchao.quantization.pt2e import MinMaxObserver

    with Qnn().in_process():
        quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype[dtype], is_linear_per_channel=True, act_observer=MinMaxObserver)
    return quantizer


def test_layer_norms_largest_bias_does_not_wrap_around_as_it_still_does_in_stock():
    norm = nn.LayerNorm(32)
    norm.bias.data[0] = 8
    assert db(export(norm, (2, 32), "a16w8")) > 55
    with pytest.raises(ptekit.CheckError):
        export(norm, (2, 32), "a16w8", quantizer=stock_quantizer("use_16a8w"))


@pytest.mark.parametrize(("precision", "dtype", "least_db"), [("a16w16", "16a16w", 55), ("a16w8", "16a8w", 45)])
def test_a_bias_beside_tiny_weights_fits_as_it_still_does_not_in_stock(precision, dtype, least_db):
    layer = nn.Linear(32, 16)
    layer.weight.data[:4] *= 1e-5
    layer.bias.data[:4] = 2
    assert db(export(layer, (2, 32), precision)) > least_db
    with patch("ptekit.quantize.make_room_for_biases"), without_repair(), pytest.raises(ptekit.CheckError):
        export(layer, (2, 32), precision, quantizer=stock_quantizer(f"use_{dtype}"))


@pytest.mark.parametrize("precision", ["int8", "a16w8"])
def test_ranges_do_not_depend_on_where_in_the_data_the_large_values_are(precision):
    data = [torch.randn(4, 16) * (8 if index % 8 == 7 else 1) for index in range(32)]
    options = {"target": TARGET, "precision": precision, "data": data, "check_samples": 32}
    assert db(ptekit.export(mlp(), (data[0],), **options)) > 25


def test_no_range_goes_to_what_a_relu_clips():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.Conv2d(8, 8, 1))
    model[0].bias.data[0] = -100
    output = export(model, (1, 3, 8, 8), "int8").report.check.outputs[0]
    assert min(output.sqnr_db, output.simulation_db) > 30


def test_masked_attention_keeps_its_scores():
    def attend(x, layer):
        return nn.functional.scaled_dot_product_attention(layer(x), x, x, attn_mask=x[..., :1].transpose(-1, -2) > -1)

    assert db(export(Function(attend, layer=nn.Linear(8, 8)), (1, 2, 6, 8), "a16w8")) > 35


def test_state_can_be_read_after_its_update():
    def step(x, layer, total):
        return layer(total.copy_(total + x))

    assert db(export(Function(step, layer=nn.Linear(8, 8), total=torch.zeros(2, 8)), (2, 8), "fp16")) > 45


def test_keeping_the_first_layer_keeps_no_other():
    program = export(nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(3))), (1, 4, 4, 4), "int8", keep_on_cpu="0")
    assert [kept.module for kept in program.plan.keep_on_cpu] == ["0"] and program.report.delegation.delegated == 2


def test_an_operator_that_qnn_lacks_is_listed_with_the_reason():
    program = export(Function(lambda x: (x.relu() > 0).bitwise_not() * x), (2, 4), "fp16", check=False)
    assert reasons(program.report)["aten::bitwise_not"] == "the delegate has no such operator"


@pytest.mark.parametrize("name", ["linear", "add"])
def test_examples(name):
    assert ptekit.export(f"example:{name}", target=TARGET).report.delegation.share == 1


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_hashed_ids_keep_their_64_bits(precision):
    module = Function(lambda ids, table, head: head(table(ids % 50)), table=nn.Embedding(50, 8), head=nn.Linear(8, 8))
    data, ids = list(torch.randint(999, (40, 4))), torch.randint(2**62, (4,))
    program = ptekit.export(module, (data[0],), target=TARGET, precision=precision, data=data, check_samples=1)
    assert sqnr_db(module(ids), ptekit.load(program)(ids)) > 20
