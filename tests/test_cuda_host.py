"""What is settled about the machine, and about a saved file, before anything is compiled or run."""

import platform
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Function, captured, mlp, with_cuda_toolchain
from torch.export import Dim

import ptekit
from ptekit.formats.pte import Delegate
from ptekit.targets import choose_precision, find_target
from ptekit.targets.cuda.saved import Manifest


@pytest.fixture
def machine(rig, monkeypatch):
    def plug_in(**gpu):
        # The answer is remembered for each set of visible devices.
        for name, value in (rig.environment(**gpu) | {"CUDA_VISIBLE_DEVICES": str(gpu)}).items():
            monkeypatch.setenv(name, value)

    return plug_in


@pytest.mark.parametrize("spelling", ["sm_90", "SM90", "sm_90a", "90", "9.0", "compute_90"])
def test_spellings_of_an_architecture(spelling):
    assert str(find_target(f"cuda:{spelling}")) == "cuda:sm_90"


def test_what_an_architecture_lacks():
    with pytest.raises(ptekit.PtekitError, match=r"Nearest: .*cuda:sm_90"):
        find_target("cuda:sm_91")
    with pytest.raises(ptekit.PtekitError, match="compute_cap"):
        find_target("cuda:h100")
    with pytest.raises(ptekit.PtekitError, match=r"does not offer bf16. Use one of fp32, fp16\.$"):
        choose_precision(find_target("cuda:sm_75"), "bf16")
    assert ("Export on Arm" in (find_target("cuda:sm_87").missing_sdk() or "")) == (platform.machine() != "aarch64")


def test_plain_cuda_is_this_machines_gpu_and_another_is_cross_compiled(machine):
    machine(sm=86)
    own, other = find_target("cuda"), find_target("cuda:sm_90")
    assert (str(own), own.evidence(), own.is_native, own.compiler_environment()) == ("cuda:sm_86", "ran", True, {})
    assert (other.evidence(), other.compiler_environment()["CUDA_VISIBLE_DEVICES"]) == ("not run", "")


@pytest.mark.parametrize(
    ("gpu", "message"), [({"version": 12040}, "driver is for CUDA 12.*Update it"), ({"sm": 61}, "sm_61, and too old")]
)
def test_a_gpu_that_will_not_do(machine, gpu, message):
    machine(**gpu)
    with pytest.raises(ptekit.PtekitError, match=message):
        find_target("cuda")


@with_cuda_toolchain
@pytest.mark.parametrize(
    ("target", "environment", "message"),
    [
        ("cuda", {"CUDA_VISIBLE_DEVICES": ""}, "-t cuda:sm_90"),
        ("cuda:sm_90", {"CXX": "no-such-compiler"}, "no-such-compiler was not found. Install g++"),
        ("cuda:sm_90", {"CXX": "false"}, "false does not compile C++20"),
        ("cuda:sm_90", {"CUDA_HOME": "nowhere"}, "has no include/cuda.h. Install NVIDIA's CUDA Toolkit 13"),
        ("cuda:sm_90", {"CUDA_HOME": "old"}, "is not version 13"),
    ],
)
def test_what_is_missing_is_named_before_the_model_loads(cli, tmp_path, target, environment, message):
    for name in ("include/cuda.h", "bin/nvcc", "bin/fatbinary"):
        (file := tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("#define CUDA_VERSION 12040")
    done = cli("export", "missing.py:net", "-t", target, env=environment)
    assert done.returncode == 1 and message in done.stderr


def test_a_dry_run_needs_no_toolchain(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    report = ptekit.export(mlp(), (torch.randn(2, 16),), target="cuda:sm_90", precision="bf16", dry_run=True).report
    assert (report.evidence, report.delegation, report.size_bytes) == ("not run", None, None)
    assert 30 < report.check.outputs[0].sqnr_db < 60 and "only the graph was checked" in str(report)


@with_cuda_toolchain
@given(
    sm=st.sampled_from([75, 80, 90, 120]),
    has_ptx=st.booleans(),
    weights=st.lists(st.tuples(st.text(min_size=1), st.lists(st.integers(0, 99), max_size=5)), max_size=4),
)
def test_the_manifest_reads_what_executorch_writes(sm, has_ptx, weights):
    from executorch.backends.cuda import cuda_weight_collector as stock

    entries = [stock.CudaWeightEntry("w", key, 8, 6, 1, 0, tuple(shape), tuple(shape)) for key, shape in weights]
    data = stock.encode_cuda_aoti_metadata([stock.CudaAotiVariant(sm, sm * has_ptx, "library")], entries)
    manifest = Manifest.of(Delegate("CudaBackend", memoryview(data), {}), "the file")
    assert manifest.weights == tuple(key for key, _ in weights)
    assert [manifest.runs_on(sm + newer) for newer in (-1, 0, 1)] == [False, True, has_ptx]
    with pytest.raises(ptekit.PtekitError, match="damaged"):
        Manifest.of(Delegate("CudaBackend", memoryview(data[:20]), {}), "the file")


def test_an_assumption_that_fails_only_where_an_inner_size_is_one_is_sound():
    from ptekit.upstream.cuda.guards import watch_guards

    sizes = (({1: Dim.DYNAMIC(min=2, max=9)},),)
    graph = captured(Function(lambda x: x[:, 1:] - x[:, :-1]), torch.randn(2, 5, 3), dynamic_shapes=sizes).graph
    program = graph.export()
    require_kept = watch_guards(program, graph.dynamic_axes())
    assert 3 * (program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[1] - 1) > 3
    require_kept()


@pytest.mark.parametrize(
    ("assume", "first_miss"),
    [
        (lambda n, m: n % 2 == 0, None),
        (lambda n, m: n == 2 * m, None),
        (lambda n, m: n % 4 == 0, 6),
        (lambda n, m: n % 3 != 0, 6),
        (lambda n, m: n != 38, 38),
        (lambda n, m: n < 30, 30),
    ],
)
def test_an_assumption_is_held_against_the_sizes_that_were_promised(assume, first_miss):
    from ptekit.upstream.cuda.guards import watch_guards

    half, inputs = Dim("half", min=2, max=20), (torch.randn(8), torch.randn(4))
    graph = captured(Function(lambda x, y: (x + 1, y + 1)), *inputs, dynamic_shapes=(({0: 2 * half}, {0: half}),)).graph
    program = graph.export()
    require_kept = watch_guards(program, graph.dynamic_axes())
    assert assume(*(node.meta["val"].shape[0] for node in program.graph.find_nodes(op="placeholder")))
    with (
        pytest.raises(ptekit.PtekitError, match=f"axis 0 of inputs.0 is {first_miss}") if first_miss else nullcontext()
    ):
        require_kept()
