import ast
import json
import math
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from support import Function, convnet, mlp, program_of, reasons
from torch import nn

import ptekit
from ptekit.targets.neuropilot import Neuropilot

TARGET = "neuropilot:mt6991"
DOUBLE = Path(__file__).parent / "doubles" / "mediatek"
REAL_SDK_PYTHON = os.environ.get("PTEKIT_TEST_MEDIATEK_PYTHON")
without_sdk = pytest.mark.skipif(not Neuropilot().missing_sdk(), reason="MediaTek's SDK is installed")


@pytest.fixture(scope="module")
def sdk_python(tmp_path_factory):
    """An environment with the double. PTEKIT_TEST_OLD_PYTHON may name one with an older Python and ExecuTorch."""
    folder = tmp_path_factory.mktemp("sdk")
    base = os.environ.get("PTEKIT_TEST_OLD_PYTHON", sys.executable)
    subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
    where = [base, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    packages = subprocess.run(where, check=True, capture_output=True, text=True).stdout
    (next(folder.glob("lib/*/site-packages")) / "sdk.pth").write_text(f"{DOUBLE}\n{packages}")
    return folder / "bin" / "python"


def export(model, shape=(1, 3, 8, 8), **options):
    data = list(torch.randn(16, *shape, generator=torch.Generator().manual_seed(0)))
    return ptekit.export(model, (data[0],), **{"target": TARGET, "data": data} | options)


def delegates(program):
    """What the double was given for each partition, behind ExecuTorch's header of 13 bytes."""
    return [json.loads(content[13:]) for suffix, content in program.companions.items() if suffix.endswith(".bin")]


@without_sdk
def test_without_the_sdk_a_plain_export_stops_at_once(cli, tmp_path):
    done = cli("export", "no/such-model", "-t", TARGET)
    assert done.returncode == 1 and all(word in done.stderr for word in ("NeuroPilot", "--sdk-python", "--dry-run"))
    assert "Load" not in done.stderr and not list(tmp_path.iterdir())


@without_sdk
def test_a_dry_run_simulates_every_precision():
    model, db = convnet(), {}
    for precision in ("fp32", "A16W16", "A16W8", "A16W4", "A8W8", "A8W4"):
        report = export(model, precision=precision, dry_run=True).report
        assert (report.evidence, report.delegation, report.size_bytes) == ("simulated", None, None)
        db[report.precision] = report.check.outputs[0].sqnr_db
    assert 90 > db["fp16"] > 50 and db["a16w16"] > db["a16w8"] > db["a16w4"] and db["int8"] > db["a8w4"]


@without_sdk
def test_the_float_simulation_overflows_where_the_npu_would():
    check = export(Function(lambda x: (x * 1e5).relu() / 1e5), dry_run=True).report.check
    assert check.passed is False and "infinity" in check.failures[0]


@without_sdk
def test_relu6_is_fused_so_that_no_range_goes_to_what_it_clips(monkeypatch):
    monkeypatch.setattr("ptekit.making.Maker.is_tunable", lambda *_: False)  # The vendor's observers, as in training.
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(inplace=True), nn.Conv2d(8, 8, 1))
    model[0].bias.data[0] = -60
    ours = export(model, precision="int8", dry_run=True).report
    plan = ours.plan.model_copy(update={"rewrites": tuple(x for x in ours.plan.rewrites if "relu6" not in x)})
    assert ours.check.outputs[0].sqnr_db > export(model, plan=plan, dry_run=True).report.check.outputs[0].sqnr_db + 9


@without_sdk
def test_attention_keeps_its_scale_and_mask():
    def attend(x, layer):
        return nn.functional.scaled_dot_product_attention(layer(x), x, x, is_causal=True, scale=0.9)

    report = export(Function(attend, layer=nn.Linear(8, 8)), precision="a16w16", dry_run=True).report
    assert report.check.outputs[0].sqnr_db > 45


@pytest.mark.parametrize("precision", ["fp16", "a16w4"])
def test_another_interpreter_compiles(sdk_python, tmp_path, precision):
    model = nn.Sequential(convnet(), Function(lambda x: x.cumsum(1)))
    program = export(model, precision=precision, sdk_python=sdk_python, dump_delegates=True, min_sqnr=0)
    (compiled,) = delegates(program)
    assert "--platform-config=mt6991" in compiled["options"] and Path(compiled["python"]) == sdk_python.parent.parent
    assert any("quantize_per_channel" in name for name in compiled["operators"]) == (precision == "a16w4")
    assert reasons(program.report) == {"aten::cumsum": "MediaTek's converter does not take it"}
    saved = program_of(program.save(tmp_path).read_bytes())
    assert [delegate.id for plan in saved.execution_plan for delegate in plan.delegates] == ["NeuropilotBackend"]
    assert program.report.evidence == "simulated" and str(sdk_python.parent.parent) not in program.plan.to_json()


def test_the_convolutions_that_the_compiler_rejects_are_found_and_replayed(sdk_python):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=d, dilation=d) for d in (1, 2, 1, 3, 3, 1)))
    options = {"precision": "a16w8", "sdk_python": sdk_python, "dump_delegates": True, "quantized_io": True}
    first = export(model, **options)
    assert [(x.module, x.reason) for x in first.plan.keep_on_cpu] == [(m, "compiler fault") for m in "134"]
    assert "cannot map a dilated convolution" in first.report.notes[0]
    assert [compiled["float_inputs"] for compiled in delegates(first)] == [[], [0], [0]]
    again = export(model, plan=first.plan, **options)
    assert again.buffer == first.buffer and "Bisect" in first.report.seconds.keys() - again.report.seconds.keys()


def test_a_trained_model_and_one_with_folded_weights_reach_the_converter_unfolded(sdk_python):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    x = torch.randn(2, 16)
    observed = prepare_pt2e(torch.export.export(mlp(), (x,)).module(), Neuropilot().quantizer("int8"))
    student = ptekit.prepare_qat(mlp(), (x,), target=TARGET)
    observed(x), student(x)
    for model in (convert_pt2e(observed, fold_quantize=True), student):
        report = ptekit.export(model, (x,), target=TARGET, sdk_python=sdk_python).report
        assert (report.delegation.on_cpu, report.check.outputs[0].sqnr_db) == ((), math.inf)


def test_a_wrong_interpreter_is_explained(tmp_path):
    venv.create(tmp_path / "empty")
    for python, message in [
        (tmp_path / "missing", "is not a program"),
        ("false", "cannot run --sdk-python"),
        (tmp_path / "empty", "needs ExecuTorch 1.6.0 or older, and has none"),
    ]:
        with pytest.raises(ptekit.PtekitError, match=message):
            export(mlp(), sdk_python=python, dry_run=True)
    with pytest.raises(ptekit.PtekitError, match="--sdk-python is for neuropilot"):
        export(mlp(), target="xnnpack", sdk_python=sys.executable)


def test_what_the_other_interpreter_imports_suits_python_3_10():
    modules = "ptekit.worker.server, ptekit.warm_up, ptekit.lowering.compiler, ptekit.lowering.edge"
    listing = "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('ptekit')), sep='\\n')"
    command = [sys.executable, "-c", f"import sys, {modules}, ptekit.lowering.placement; {listing}"]
    files = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert len(files) > 10
    for file in files:
        tree = ast.parse(Path(file).read_text(), feature_version=(3, 10))
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        roots = {(getattr(x, "module", None) or x.names[0].name).split(".")[0] for x in imports}
        assert roots <= {*sys.stdlib_module_names, "ptekit", "torch", "executorch"} - {"tomllib"}, file
        assert {alias.name for x in imports for alias in x.names}.isdisjoint({"StrEnum", "Self", "chdir"}), file


@pytest.mark.skipif(
    not REAL_SDK_PYTHON and bool(Neuropilot().missing_sdk()),
    reason="MediaTek's SDK is not installed, and PTEKIT_TEST_MEDIATEK_PYTHON names no interpreter that has it",
)
@pytest.mark.parametrize("precision", Neuropilot().precisions())
def test_with_the_real_sdk(precision):
    program = export(convnet(), precision=precision, sdk_python=REAL_SDK_PYTHON, min_sqnr=0)
    assert program.report.delegation.cpu_work < 0.5 and b"NeuropilotBackend" in program.buffer
