import pytest
import torch
from support import mlp

import ptekit
from ptekit.precision import Precision
from ptekit.targets import find_target, target_for_backends, target_kinds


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


def test_a_file_runs_on_its_accelerator_and_never_on_a_plug_in_that_shares_a_back_end(monkeypatch):
    kinds = target_kinds()
    kinds["narrow"] = type("Narrow", (kinds["xnnpack"],), {"name": "narrow"})
    monkeypatch.setattr("ptekit.targets.target_kinds", lambda: kinds)
    files = [(), ["XnnpackBackend"], ["XnnpackBackend", "QnnBackend"]]
    assert [target_for_backends(own).name for own in files] == ["portable", "xnnpack", "qnn"]
