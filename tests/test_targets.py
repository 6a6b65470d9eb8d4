import os
import sys

import pytest
import torch
from support import Function, colour_classifier, convnet, mlp, sqnr_db
from torch.export import Dim

import ptekit
from ptekit.precision import Precision
from ptekit.targets import find_target
from ptekit.targets.qnn import Qnn

needs_qnn = pytest.mark.skipif(bool(Qnn().missing_tools()), reason=Qnn().missing_tools() or "")


@pytest.mark.parametrize(
    ("spelling", "name"), [("8a8w", "int8"), ("A8W8", "int8"), ("16a4w", "a16w4"), ("8da4w", "int4")]
)
def test_vendors_spellings(spelling, name):
    assert Precision.parse(spelling) == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qnn", "needs a chip"),
        ("qnn:SM8651", "Nearest: .*qnn:SM8650"),
        ("SM8650", "Nearest: qnn:SM8650"),
        ("xnnpack:a", "no chip"),
    ],
)
def test_an_unknown_target_names_the_nearest(name, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        find_target(name)


def test_another_package_adds_a_target(tmp_path, monkeypatch):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info" / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info" / "entry_points.txt").write_text(
        "[ptekit.targets]\nfaraway = support:CannotRunHere\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert ptekit.export(mlp(), (torch.randn(1, 16),), target="Faraway").report.target == "faraway"


@needs_qnn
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


@needs_qnn
def test_simulation_covers_the_samples_that_the_emulator_does_not(photos):
    report = ptekit.export(colour_classifier(), target="qnn:SM8650", precision="int8", data=photos).report
    assert [(a.evidence, a.samples, a.after) for a in report.check.accuracy] == [
        ("emulated", 8, 100),
        ("simulated", 36, 100),
    ]


@needs_qnn
def test_qnn_refuses_what_the_chip_cannot_do():
    with pytest.raises(ptekit.PtekitError, match="needs fixed shapes"):
        ptekit.export(mlp(), (torch.randn(2, 16),), dynamic_shapes=({0: Dim("n", max=4)},), target="qnn:SM8650")
    with pytest.raises(ptekit.PtekitError, match=r"does not offer fp16. Use int8"):
        ptekit.export(mlp(), (torch.randn(2, 16),), target="qnn:SM8350", precision="fp16")


@needs_qnn
def test_a_file_that_is_qnn_in_name_only_is_refused(monkeypatch):
    monkeypatch.setattr("ptekit.targets.qnn._CHIPS_WITHOUT_FP16", ())  # QNN itself then declines every operation.
    with pytest.raises(ptekit.PtekitError, match="none of the operations"):
        ptekit.export(Function(torch.relu), (torch.randn(4),), target="qnn:SM8635")


@needs_qnn
def test_missing_qnn_libraries_are_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert "Point QNN_SDK_ROOT" in Qnn().missing_tools()
    monkeypatch.delenv("QNN_SDK_ROOT")
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(ptekit.PtekitError, match="pip install onnxruntime-qnn"):
        ptekit.export(mlp(), (torch.randn(2, 16),), target="qnn:SM8650")
