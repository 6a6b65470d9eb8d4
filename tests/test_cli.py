import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import colour_classifier, mlp

import ptekit
from ptekit.cli.run import run_file


def test_help_and_targets_import_nothing_heavy(cli):
    for command in ("--help", "targets"):
        result = cli(command, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0 and "typer" in imported
        assert not imported & {"torch", "numpy", "transformers"}


def test_targets_as_json(cli):
    targets = {entry["name"]: entry for entry in json.loads(cli("targets", "--json").stdout)["targets"]}
    assert targets["xnnpack"]["installed"] and "int8-dynamic" in targets["xnnpack"]["precisions"]
    assert targets["qnn"]["chips"]["SM8650"][:2] == ["fp16", "a16w16"] and len(targets["qnn"]["chips"]) == 25
    assert all("never" in targets[name]["tested"] for name in ("qnn", "neutron", "neuropilot"))


def test_export_run_and_check_a_text_model(cli, text_model, tmp_path):
    exported = cli("export", text_model, "-p", "int8-dynamic", "--json")
    report = json.loads(exported.stdout)
    assert [line.split()[0] for line in exported.stderr.splitlines()] == list(report["seconds"])
    assert (report["file"], report["check"]["evidence"]) == ("tiny-bert.pte", "ran")
    assert report["size_bytes"] == (tmp_path / "tiny-bert.pte").stat().st_size

    (result,) = json.loads(cli("run", "tiny-bert.pte", "a good film", "--json").stdout)["results"]
    assert {entry["label"] for entry in result["predictions"][0]} == {"sad", "glad"}
    assert sum(entry["probability"] for entry in result["predictions"][0]) == pytest.approx(1)
    assert cli("check", "tiny-bert.pte").stdout.startswith("Passed")


def test_export_an_image_model_with_a_summary_that_fits_a_screen(cli, image_model, photos, tmp_path):
    result = cli("export", image_model, "-p", "fp16", "--data", photos, "--shape", "1..2x3x32x32", "-o", "out/")
    labels = {line[:11].strip() for line in result.stdout.splitlines()}
    assert labels >= {"File", "Delegated", "On the CPU", "Accuracy", "Evidence", "Latency"}
    assert len(result.stdout.splitlines()) < 20
    checked = cli("check", "out/tiny-net.pte", "--model", image_model, "--data", photos, "--json")
    assert json.loads(checked.stdout)["check"]["accuracy"][0]["samples"] == 36


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["export", "example:add", "-t", "xnpack"], 2, "Nearest: xnnpack"),
        (["export", "example:add", "-p", "fp61"], 2, "Nearest: fp16"),
        (["export", "example:add", "--no-such-option"], 2, "--no-such-option"),
        (["export", "example:add", "-p", "int8"], 1, "Pass --data"),
        (["export", "example:add", "-o", f"{os.devnull}/m.pte"], 1, "cannot write"),
        (["run", "none.pte"], 1, "cannot read none.pte"),
    ],
)
def test_errors_give_a_status_a_message_and_one_json_document(cli, arguments, status, message):
    result = cli(*arguments, "--json")
    assert result.returncode == status
    assert message in json.loads(result.stdout)["error"] and message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_failed_check_leaves_the_old_file(cli, tmp_path):
    (tmp_path / "m.pte").write_bytes(b"old")
    result = cli("export", "example:linear", "-p", "fp16", "--min-sqnr", "120", "-o", "m.pte", "--json")
    assert result.returncode == 1 and json.loads(result.stdout)["check"]["failures"]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m.pte": b"old"}


def test_an_interrupted_export_leaves_the_old_file(tmp_path):
    (tmp_path / "m.pte").write_bytes(b"old")
    command = [sys.executable, "-m", "ptekit", "export", "example:mv2_untrained", "-o", "m.pte"]
    # A test run in the background would pass on its own deafness to Ctrl-C.
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **options) as process:
        assert any(line.startswith("Rewrite") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m.pte": b"old"}


def run(file, *inputs, output=None):
    return run_file(file, None, list(map(str, inputs)), None, 1, output, verbose=False)


def test_run_names_the_class_of_each_picture_and_keeps_labels_as_text(photos, tmp_path):
    from ptekit.report.terminal import as_text

    model = colour_classifier(labels=["\x1b[2J[bold]red", "green", "blue"], args=(torch.randn(2, 3, 8, 8),))
    _, rows = run(ptekit.export(model).save(tmp_path), photos / "red" / "0.png", photos / "blue" / "0.png")
    assert [line.split()[-1] for line in as_text(rows).splitlines()[1::2]] == [r"\x1b[2J[bold]red", "blue"]


def test_run_takes_and_saves_arrays(tmp_path):
    module, x = mlp(), torch.randn(1, 16)
    file = ptekit.export(module, (x,), bare=True).save(tmp_path)
    np.save(tmp_path / "x.npy", x.double().numpy())
    run(file, tmp_path / "x.npy", output=tmp_path / "y.npz")
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npz")["output.0"]), module(x))
    assert run(file)[0]["results"][0]["outputs"][0]["shape"] == [1, 8]
    with pytest.raises(ptekit.PtekitError, match="no preprocessing"):
        run(file, "a text")
