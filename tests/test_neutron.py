import json
from pathlib import Path

import pytest
import torch
from support import Function, colour_classifier, convnet, is_in_flatbuffer, needs, program_of, reasons
from torch import nn

import ptekit
from ptekit.targets.neutron import Neutron

TARGET = "neutron:imxrt700"
DOUBLE = {"PYTHONPATH": str(Path(__file__).parent / "doubles" / "nxp")}
pytestmark = needs(Neutron())
without_sdk = pytest.mark.skipif(not Neutron().missing_sdk(), reason="NXP's SDK is installed")


def dry_run(model, shape=(1, 3, 8, 8), **options):
    data = list(torch.randn(16, *shape))
    return ptekit.export(model, (data[0],), **{"target": TARGET, "data": data, "dry_run": True} | options)


@without_sdk
def test_without_the_sdk_a_plain_export_stops_at_once(cli, tmp_path):
    done = cli("export", "no/such-model", "-t", TARGET)
    assert done.returncode == 1 and "pip install eiq-neutron-sdk" in done.stderr and "--dry-run" in done.stderr
    assert "Load" not in done.stderr and not list(tmp_path.iterdir())


@without_sdk
def test_a_dry_run_partitions_and_runs_the_intermediate(tmp_path):
    program = dry_run(convnet(), dump_delegates=True)
    report = program.report
    assert (report.evidence, report.check.passed, report.size_bytes) == ("intermediate checked", True, None)
    assert report.delegation.partitions == 1 and report.delegation.cpu_work < 0.05
    assert report.check.outputs[0].simulation_db > 30
    with pytest.raises(ptekit.PtekitError, match=r"no \.pte"):
        program.save(tmp_path)
    (dump,) = program.save_companions(tmp_path)
    assert list(tmp_path.iterdir()) == [dump] and dump.read_bytes()[4:8] == b"TFL3"


@pytest.mark.parametrize("name", ["deep_autoencoder", "ds_cnn", "mobilenet_v1_025", "resnet8", "streaming_wakeword"])
def test_mlperf_tiny(name):
    report = ptekit.export(f"example:{name}", target=TARGET, weights="random", data="random", dry_run=True).report
    assert report.check.passed and report.delegation.cpu_work < 0.25


def test_partitions_with_feature_maps_at_their_ends_and_the_cpu_between():
    model = Function(
        lambda x, a, b: (b(a(x).sin()), a(x).sin().mean(1)), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 4, (1, 3))
    )
    report = dry_run(model, (1, 3, 6, 9)).report
    assert report.check.passed and report.delegation.partitions >= 2
    assert reasons(report)["aten::sin"] == "the delegate has no such operator"


def test_the_reason_for_an_operator_that_neutron_has_in_other_forms():
    report = dry_run(nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(2, dilation=2))).report
    assert "shapes or arguments" in reasons(report)["aten::max_pool2d_with_indices"]


@pytest.mark.parametrize("after", [torch.sigmoid, torch.tanh, lambda x: x * x.sigmoid() * 5])
def test_no_range_is_borrowed_or_fixed_as_it_still_is_in_stock(after):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), Function(after))
    report = dry_run(model).report
    assert report.check.outputs[0].sqnr_db > 28 and report.check.passed and report.delegation.partitions == 1
    from executorch.backends.nxp.backend.neutron_target_spec import NeutronTargetSpec
    from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer

    assert not dry_run(model, quantizer=NeutronQuantizer(NeutronTargetSpec("imxrt700"))).report.check.passed


def test_integer_inputs_stay_integers():
    model, data = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 8)), list(torch.randint(50, (16, 1, 4)))
    assert ptekit.export(model, (data[0],), target=TARGET, data=data, dry_run=True).report.check.passed


def test_a_dry_run_reports_a_missed_budget_and_does_not_raise(photos):
    check = ptekit.export(colour_classifier(), target=TARGET, data=photos, dry_run=True, min_sqnr=90).report.check
    assert check.passed is False and "needs 90" in check.failures[0]
    assert (check.accuracy[0].evidence, check.accuracy[0].after) == ("intermediate checked", 100)


def test_with_an_sdk_the_file_is_written_and_a_crash_is_bisected(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def build():\n"
        "    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1)\n"
        "    return nn.Sequential(*layers), (torch.randn(1, 3, 8, 8),)\n"
    )
    options = "--data", "random", "--quantized-io", "--dump-delegates", "--compile-spec", "fetch_constants_to_sram=True"
    environment = DOUBLE | {"DOUBLE_CRASHES_ON": "DEPTHWISE_CONV_2D"}
    done = cli("export", "net.py:build", "-t", TARGET, *options, "--json", env=environment)
    assert done.returncode == 0, done.stderr
    report, pte = json.loads(done.stdout), (tmp_path / "build.pte").read_bytes()
    assert [(x["module"], x["reason"]) for x in report["plan"]["keep_on_cpu"]] == [("2", "compiler fault")]
    assert report["check"]["evidence"] == "intermediate checked" and report["quantized_io"]["inputs"]["0"]["scale"] > 0
    delegates = program_of(pte).execution_plan[0].delegates
    assert [delegate.id for delegate in delegates] == ["NeutronBackend"] * 2
    for index in range(2):
        compiled = (tmp_path / f"build.delegate{index}.bin").read_bytes()
        assert b"test double:sram" in compiled and is_in_flatbuffer(pte, compiled)
    with pytest.raises(ptekit.PtekitError, match="runs only on a chip"):
        ptekit.load(pte)


@pytest.mark.skipif(bool(Neutron().missing_sdk()), reason="NXP's SDK is not installed")
def test_with_the_real_sdk():
    program = dry_run(convnet(), dry_run=False)
    assert [delegate.id for delegate in program_of(program.buffer).execution_plan[0].delegates] == ["NeutronBackend"]
