"""`ptekit build`, on this machine and on a Ray cluster on loopback."""

import hashlib
import inspect
import json
import os
import re
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import convnet

import ptekit
from ptekit.errors import UsageError
from ptekit.fleet.orders import Options, read_orders
from ptekit.quantize import survey
from ptekit.reuse import reusing

FACTORIES = """
import os, pathlib, signal, time
import torch
from sizes import WIDTH

def small():
    torch.manual_seed(0)
    with open(MARKS, "a") as marks:
        print(os.getppid(), file=marks)
    return torch.nn.Linear(WIDTH, 4), (torch.ones(1, WIDTH),)

def crashes():
    print("about to crash")
    os.kill(os.getpid(), signal.SIGSEGV)
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "net.py").write_text(FACTORIES.replace("MARKS", repr(str(tmp_path / "marks"))))
    (folder / "sizes.py").write_text("WIDTH = 16")
    return folder


def orders_of(folder, text):
    (folder / "ptekit.toml").write_text(text)
    return read_orders(folder / "ptekit.toml")


def test_the_documented_file_gives_an_order_for_each_target(tmp_path):
    text = re.search(r"```toml\n(.*?)```", (Path(__file__).parent.parent / "docs/build.md").read_text(), re.DOTALL)[1]
    output, orders = orders_of(tmp_path, "\ufeff" + text.replace("precisions = ", "Max-Drop = 2\r\nprecision = "))
    assert output == tmp_path / "out" and orders[1].stem == "resnet18.a1_in1k.qnn-SM8650.int8"
    assert [(x.model, x.options.data, x.options.max_drop) for x in orders] == [
        ("timm/resnet18.a1_in1k", str(tmp_path / "photos"), 2)
    ] * 3


def test_every_export_option_is_available():
    in_python_only = {"args", "kwargs", "dynamic_shapes", "quantizer", "verbose", "progress"}
    parameters = inspect.signature(ptekit.export).parameters
    assert parameters.keys() - Options.model_fields.keys() == in_python_only | {
        "model",
        "target",
        "precision",
        "detail",
    }
    assert all(value == parameters[name].default or not value for name, value in Options())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[export]]\nmodel = "a"\n[[export]]\nmodel = "b"\nmax_dorp = 1', r"line 5: unknown key 'max_dorp'.*max_drop"),
        ('data = "x"\n[[export]]\nmodel = "a"', r"line 1: .*into an \[\[export\]\]"),
        ('[[export]]\nmodel = "a"\ncheck = "perhaps"', "line 3: check: "),
        ('[[export]]\ntargets = "xnnpack"', r"\[\[export\]\] 1: models"),
        ('[[export]]\nmodel = "a"\ntarget = "xnpack"', "unknown target"),
        ('[[export]]\nmodels = ["one/a", "two/A"]', "would write a.pte"),
        ('[[export]]\nmodel = "a"\nname = "../up"', "line 3: name"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        orders_of(tmp_path, text)


def test_exports_of_one_model_share_its_capture_and_calibration(monkeypatch):
    module, data, runs = convnet(), list(torch.randn(8, 1, 3, 8, 8)), []
    stock = survey.Survey.__init__
    monkeypatch.setattr(survey.Survey, "__init__", lambda *args, **kwargs: runs.append(1) or stock(*args, **kwargs))
    with reusing({}):
        ptekit.export(module, (data[0],), target="neuropilot:mt6991", precision="int8", data=data, dry_run=True)
        shared = ptekit.export(module, (data[0],), precision="int8", data=data)
    alone = ptekit.export(module, (data[0],), precision="int8", data=data)
    assert len(runs) == 2 and shared.buffer == alone.buffer


def test_failures_stop_nothing_and_a_rerun_does_only_what_is_missing(project, cli):
    torch.export.save(torch.export.export(torch.nn.Linear(8, 8), (torch.ones(1, 8),)), project / "layer.pt2")
    good = '[[export]]\nmodel = "layer.pt2"\ntargets = ["xnnpack", "portable"]\nreport = true\n'
    bad = '[[export]]\nmodel = "layer.pt2"\nname = "slow"\ntime_limit = 0.001\n'
    bad += (
        '[[export]]\nmodel = "layer.pt2"\nname = "refused"\nprecision = "int8"\n[[export]]\nmodel = "net.py:crashes"\n'
    )
    (file := project / "ptekit.toml").write_text(good + bad)
    done = cli("build", file, "--json", "--verbose")
    entries = {entry["name"]: entry for entry in json.loads(done.stdout)["exports"]}
    assert done.returncode == 1 and [x["status"] for x in entries.values()] == ["built"] * 2 + ["failed"] * 3
    assert "about to crash" in done.stderr
    for name, cause in {"slow": "time_limit", "refused.int8": "calibrated on data", "crashes": "crashed"}.items():
        assert cause in entries[name]["error"]
    for name, artifact in entries["layer.xnnpack"]["files"].items():
        assert hashlib.sha256((project / "out" / name).read_bytes()).hexdigest() == artifact["sha256"]
    assert ptekit.check(project / "out/layer.portable.pte").passed and (project / "out/layer.xnnpack.html").exists()

    file.write_text(good)
    (other := project / "other.toml").write_text('[[export]]\nmodel = "layer.pt2"\nname = "other"\ntime_limit = 0.001')
    assert [entry.name for entry in ptekit.build(other).exports] == ["other"]
    assert [line.split()[0] for line in cli("build", file).stdout.splitlines()] == ["kept", "kept"]
    (project / "out/layer.portable.pte").write_bytes(b"damaged")
    assert [entry.status for entry in ptekit.build(file).exports] == ["kept", "built"]
    listed = json.loads((project / "out/ptekit-manifest.json").read_text())["exports"]
    assert [entry["build_file"] for entry in listed] == ["../other.toml", "../ptekit.toml", "../ptekit.toml"]


def test_a_changed_input_changes_the_stamp(project):
    from ptekit.fleet.stamps import Stamps

    (project / "layer.pt2").touch()
    (photos := project / "photos").mkdir()
    _, (order, factory) = orders_of(project, '[[export]]\nmodels = ["layer.pt2", "net.py:small"]\ndata = "photos"')
    before = Stamps().of(order)
    assert Stamps().of(order) == before and Stamps().of(factory) is None
    (photos / "new.jpg").touch()
    assert Stamps().of(order) != before


def test_ray_gives_the_same_files_although_a_worker_is_killed(project, monkeypatch):
    ray = pytest.importorskip("ray", reason="needs the extra 'ray'")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    (file := project / "ptekit.toml").write_text('[[export]]\nmodel = "net.py:small"\nprecisions = ["fp32", "fp16"]')
    marks, killed = project.parent / "marks", []

    def kill_the_first():
        while not marks.exists() or not marks.read_text().strip():
            time.sleep(0.01)
        killed.append(psutil.Process(int(marks.read_text().split()[0])).name())
        os.kill(int(marks.read_text().split()[0]), signal.SIGKILL)

    threading.Thread(target=kill_the_first, daemon=True).start()
    cluster = ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=80 << 20)
    try:
        manifest = ptekit.build(file, ray=cluster.address_info["address"])
    finally:
        ray.shutdown()
    assert not manifest.failures and killed[0].startswith("ray::") and len(set(marks.read_text().split())) == 2
    for precision in ("fp32", "fp16"):
        here = ptekit.export(f"{project}/net.py:small", precision=precision)
        assert (project / f"out/small.{precision}.pte").read_bytes() == here.buffer


def test_a_file_in_a_compile_spec_is_relative_to_the_build_file_and_travels(tmp_path):
    (tmp_path / "board.ini").touch()
    _, (order,) = orders_of(tmp_path, '[[export]]\nmodel = "a/b"\ncompile_specs = {config_ini = "board.ini", x = "y"}')
    ((key, path),) = order.inputs().items()
    assert path == tmp_path / "board.ini"
    assert order.with_inputs({key: Path("/there")}).options.compile_specs == {"config_ini": "/there", "x": "y"}
