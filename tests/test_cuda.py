"""Real CUDA programs, cross-compiled, taken apart, and run on the CPU by tests/cuda_rig."""

import json
import platform
import re
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import Attention, Codec, Dilated, Function, program_of, reasons, sqnr_db
from torch import nn

import ptekit
from ptekit.formats.pte import read_weights


@dataclass
class Saved:
    module: nn.Module
    program: ptekit.Program
    path: Path


@pytest.fixture(scope="module")
def saved(rig, tmp_path_factory):
    """Exported as on a build server, with no GPU."""
    torch.manual_seed(0)
    module, options = Dilated(), {"target": rig.target(), "etrecord": True, "dump_delegates": True}
    program = ptekit.export(module, (torch.randn(1, 3, 8, 8),), {"gain": torch.randn(10)}, **options)
    return Saved(module, program, program.save(tmp_path_factory.mktemp("saved") / "net.pte"))


@pytest.fixture
def copied(saved, tmp_path):
    shutil.copytree(saved.path.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "net.pte"


def cubin_architectures(content, folder):
    """cuobjdump does not find the fatbins where they lie, so each is cut out."""
    import triton

    found = []
    for match in re.finditer(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)), content):
        (size,) = struct.unpack_from("<Q", content, match.end())
        (file := folder / "kernel.fatbin").write_bytes(content[match.start() : match.start() + 16 + size])
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--list-elf", file], text=True)
        found += re.findall(r"(sm_\w+)\.cubin", listing)
    return found


def test_the_file_is_one_delegate_with_cubins_for_the_named_gpu(saved, tmp_path):
    pte = saved.path.read_bytes()
    (forward,) = (plan for plan in program_of(pte).execution_plan if plan.name == "forward")
    assert [delegate.id for delegate in forward.delegates] == ["CudaBackend"]
    assert {operator.name.partition("::")[0] for operator in forward.operators} == {"et_copy"}
    assert set(cubin_architectures(pte, tmp_path)) == {"sm_90a"}
    assert saved.program.companions[".delegate0.so"] in pte


def test_the_weights_lie_in_the_ptd_with_convolutions_channels_last(saved):
    stored = set(map(bytes, read_weights(saved.path.with_suffix(".ptd").read_bytes(), "").values()))
    head, dense = saved.module.head.weight.detach(), saved.module.dense.weight.detach()
    assert {head.numpy().tobytes(), dense.permute(0, 2, 3, 1).numpy().tobytes()} <= stored
    assert head.numpy().tobytes() not in saved.path.read_bytes()


def test_every_file_takes_the_programs_name(saved):
    suffixes = "pte ptd golden.safetensors etrecord delegate0.bin delegate0.so delegate0.cpp"
    assert {file.name for file in saved.path.parent.iterdir()} == {f"net.{suffix}" for suffix in suffixes.split()}
    from executorch.devtools import parse_etrecord

    assert parse_etrecord(str(saved.path.with_suffix(".etrecord"))).edge_dialect_program is not None


@pytest.mark.skipif(platform.machine() != "x86_64", reason="looks for x86 instructions")
def test_host_code_is_not_tuned_to_this_machine(saved):
    assert set(re.findall(rb"-march=\S+|-mavx\S*", saved.program.companions[".delegate0.cpp"])) == {b"-march=x86-64-v2"}
    code = subprocess.check_output(["objdump", "-d", saved.path.with_suffix(".delegate0.so")], text=True)
    assert "%xmm" in code and not re.search(r"%[yz]mm|\sv[a-z]+ .*%xmm", code)


def test_with_no_gpu_the_report_says_not_run_but_the_graph_was_checked(saved):
    report = saved.program.report
    assert (report.evidence, report.check.passed, report.check.inputs_run) == ("not run", None, 5)
    assert (
        report.check.outputs[0].sqnr_db > 100 and report.weights_bytes == saved.path.with_suffix(".ptd").stat().st_size
    )
    assert "not run (the graph in PyTorch" in str(report) and "ptekit check" in str(report)
    assert ptekit.Report.from_json(report.to_json()) == report


def test_check_on_the_gpus_machine_finishes_the_job_without_the_model(copied, cli, rig, tmp_path):
    (tmp_path / "temporary").mkdir()
    rig.take_log()
    done = cli("check", "net.pte", "--json", env=rig.environment() | {"TMPDIR": str(tmp_path / "temporary")})
    check, log = json.loads(done.stdout)["check"], rig.take_log()
    assert (check["evidence"], check["passed"], check["inputs_run"]) == ("ran", True, 5)
    assert check["outputs"][0]["sqnr_db"] > 100
    assert log.count("replay") == 2
    # The input's layout, two convolutions, the taps and their mixing, the depthwise sum, the mean and the head.
    assert len(log) - 2 == 5 * 8
    assert not [path for path in (tmp_path / "temporary").rglob("*") if path.is_file()]


def test_check_catches_a_kernel_that_is_wrong(copied, cli, rig, tmp_path):
    for record in shutil.copytree(rig.folder, tmp_path / "faulty").rglob("*.json"):
        record.write_text(record.read_text().replace("acc += tl.dot", "acc += 1.01 * tl.dot"))
    done = cli("check", "net.pte", env=rig.environment() | {"RIG_FOLDER": str(tmp_path / "faulty")})
    assert done.returncode == 1 and re.search(r"output on the example reaches \d+.\d dB, and needs 50", done.stderr)


def test_two_models_share_a_folder_and_each_needs_its_own_weights(copied, cli, rig, tmp_path):
    done = cli("export", "example:linear", "-t", "cuda:SM80", "--json")
    assert json.loads(done.stdout)["target"] == "cuda:sm_80" and "linear.ptd" in done.stdout
    assert set(cubin_architectures((tmp_path / "linear.pte").read_bytes(), tmp_path)) == {"sm_80"}
    with pytest.raises(ptekit.PtekitError, match=r"net\.pte needs an sm_90 GPU.*driver"):
        ptekit.load(copied)
    (tmp_path / "linear.ptd").replace(tmp_path / "net.ptd")
    with pytest.raises(ptekit.PtekitError, match=r"net\.ptd holds another export's weights"):
        ptekit.load(copied)
    assert re.search(r"linear\.ptd, which is missing", cli("run", "linear.pte").stderr)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ptd: ptd[:-100], "net.ptd is cut short"),
        (lambda ptd: ptd[:-20] + bytes([ptd[-20] ^ 1]) + ptd[-19:], "net.ptd is damaged"),
        (lambda ptd: b"", "net.ptd is not an ExecuTorch weights file"),
    ],
)
def test_spoilt_weights_are_refused(copied, spoil, message):
    weights = copied.with_suffix(".ptd")
    weights.write_bytes(spoil(weights.read_bytes()))
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.check(copied)


def test_another_gpu_is_refused_with_the_fix(copied, rig, monkeypatch):
    for name, value in (rig.environment(sm=120) | {"CUDA_VISIBLE_DEVICES": "120"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(
        ptekit.PtekitError, match=r"built for sm_90, and this GPU is sm_120\. Export with -t cuda:sm_120"
    ):
        ptekit.load(copied)


def test_a_graph_that_is_wrong_is_refused_with_no_gpu(rig):
    """At batch 1 eager drops the axis, and a compiled program does not."""
    with pytest.raises(ptekit.CheckError, match="squeeze drops a dynamic axis"):
        ptekit.export(
            Function(lambda x: x.squeeze().softmax(0)), (torch.randn(3, 4),), shapes="1..8x4", target=rig.target()
        )


class TestWithAGpu:
    """The check runs the file itself."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def gpu(cls, rig, saved):
        with rig.plugged_in():
            yield

    def test_an_output_loses_a_squeezed_axis(self, rig):
        module = Function(lambda x: x.sum(1, True).squeeze())
        loaded = ptekit.load(ptekit.export(module, (torch.randn(3, 4),), shapes="1..8x4", target=rig.target()))
        for x in (torch.randn(1, 4), torch.randn(2, 4)):
            torch.testing.assert_close(loaded(x), module(x))

    def test_load_finds_the_weights(self, saved, copied, tmp_path):
        x, gain = torch.randn(1, 3, 8, 8), torch.randn(10)
        weights = copied.with_suffix(".ptd").rename(tmp_path / "aoti_cuda_blob.ptd")
        for loaded in (
            ptekit.load(saved.program),
            ptekit.load(copied),
            ptekit.load(saved.program.buffer, data_path=weights),
        ):
            torch.testing.assert_close(loaded(x, gain=gain), saved.module(x, gain=gain))
        with pytest.raises(ptekit.PtekitError, match="data_path="):
            ptekit.load(saved.program.buffer)

    @pytest.mark.parametrize(("precision", "is_fused"), [("bf16", True), ("fp16", False)])
    def test_attention_with_dynamic_sizes(self, rig, precision, is_fused):
        rig.take_log()
        report = ptekit.export(Attention().as_model(), target=rig.target(), precision=precision).report
        log = rig.take_log()
        assert report.evidence == "ran" and not report.delegation.on_cpu and 45 < report.check.outputs[0].sqnr_db < 100
        assert any("sdpa" in name for name in log) == is_fused and "replay" not in log

    def test_queries_keys_and_values_take_one_launch(self, rig):
        def attend(x, **layers):
            heads = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in layers.values())
            return nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)

        module = Function(attend, query=nn.Linear(32, 64), key=nn.Linear(32, 32), value=nn.Linear(32, 32))
        options = {"shapes": "2x2..20x32", "target": rig.target(), "precision": "bf16"}
        loaded = ptekit.load(ptekit.export(module, (torch.randn(2, 9, 32),), **options))
        rig.take_log()
        assert sqnr_db(module(x := torch.randn(2, 17, 32)), loaded(x)) > 35
        assert sum(name.startswith("triton_tem") for name in rig.take_log()) == 1

    def test_a_strided_stem_and_global_pooling_convert_no_weight(self, rig):
        """The stem's result is channels-last, and pooling that ends in `as_strided`."""
        layers = nn.Conv2d(3, 16, 7, 2, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        module, x = nn.Sequential(*layers), torch.randn(2, 3, 13, 12)
        program = ptekit.export(module, (x,), target=rig.target())
        torch.testing.assert_close(ptekit.load(program)(x), module(x))
        stored = map(bytes, read_weights(program.companions[".ptd"], "").values())
        assert module[2].weight.detach().permute(0, 2, 3, 1).numpy().tobytes() in stored

    def test_methods_share_their_weights(self, rig):
        module = Codec()
        program = ptekit.export(module.methods(), target=rig.target())
        assert program.report.weights_bytes < 1.5 * module.shared.weight.nbytes
        loaded, x, gain = ptekit.load(program), torch.randn(3, 128), torch.randn(16)
        torch.testing.assert_close(loaded.encode(x[:2]), module.encode(x[:2]))
        torch.testing.assert_close(loaded.decode(x, gain=gain), module.decode(x, gain=gain))

    def test_state_in_a_cell_and_an_operation_on_the_cpu(self, rig):
        def step(x, cell, hidden):
            hidden.copy_(cell(x.erf(), hidden))
            return hidden * 2

        module = Function(step, cell=nn.GRUCell(16, 16), hidden=torch.ones(2, 16))
        program = ptekit.export(module, (torch.randn(2, 16),), target=rig.target(), keep_on_cpu="aten::erf")
        assert reasons(program.report) == {"aten::erf": "kept there on request"}
        x = torch.randn(2, 16)
        first, second = ptekit.load(program), ptekit.load(program)
        results = [first(x), first(x), second(x)]
        torch.testing.assert_close(results[:2], [module(x), module(x)])
        torch.testing.assert_close(results[2], results[0])

    def test_an_operation_that_assumes_too_much_goes_to_the_cpu_and_sizes_cross_over(self, rig):
        module = Function(lambda x: nn.functional.adaptive_avg_pool2d(x, 3).reshape(x.shape[0], -1) + 1)
        report = ptekit.export(
            module, (torch.randn(2, 2, 12, 12),), shapes="1..3x2x8..16x12", target=rig.target()
        ).report
        assert [kept.operator for kept in report.plan.keep_on_cpu] == ["aten::adaptive_avg_pool2d"]
        assert (report.evidence, report.delegation.partitions) == ("ran", 1)

    def test_tf32_is_used_and_meets_its_simulation(self, rig, monkeypatch):
        module, x = nn.Conv2d(16, 16, 3), torch.randn(1, 16, 6, 6)
        ran = ptekit.export(module, (x,), target=rig.target(), precision="tf32").report.check
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        simulated = ptekit.export(module, (x,), target=rig.target(), precision="tf32").report.check
        assert (ran.evidence, simulated.evidence) == ("ran", "not run")
        assert 55 < ran.outputs[0].sqnr_db < 75 and abs(ran.outputs[0].sqnr_db - simulated.outputs[0].sqnr_db) < 0.5
