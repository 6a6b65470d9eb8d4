"""On a real GPU: the native path with its autotuning, and cross-compiled files."""

import json

import pytest
import torch
from support import Attention, Codec, Dilated, sqnr_db

import ptekit
from ptekit.targets import find_target
from ptekit.targets.cuda import Cuda
from ptekit.targets.cuda.gpu import find_gpu

OBSTACLE = find_gpu().obstacle or Cuda().missing_sdk()
pytestmark = pytest.mark.skipif(bool(OBSTACLE), reason=f"needs an NVIDIA GPU: {OBSTACLE}")


@pytest.fixture(params=["fp32", "tf32", "fp16", "bf16"])
def precision(request):
    if request.param not in find_target("cuda").precisions():
        pytest.skip(f"this GPU has no {request.param}")
    return request.param


def test_convolutions_through_a_cuda_graph(precision):
    module, gain = Dilated(), torch.randn(10)
    program = ptekit.export(module, (torch.randn(4, 3, 32, 32),), {"gain": gain}, target="cuda", precision=precision)
    assert (program.report.evidence, program.report.delegation.on_cpu) == ("ran", ())
    loaded = ptekit.load(program)
    for x in torch.randn(8, 4, 3, 32, 32):
        assert sqnr_db(module(x, gain=gain), loaded(x, gain=gain)) > (80 if precision == "fp32" else 30)


def test_attention_with_dynamic_sizes(precision):
    report = ptekit.export(Attention().as_model(), target="cuda", precision=precision).report
    assert (report.evidence, report.check.passed, report.delegation.on_cpu) == ("ran", True, ())


def test_methods_of_a_module_that_is_on_the_gpu(tmp_path):
    module = Codec().cuda()
    path = ptekit.export(module.methods(), target="cuda").save(tmp_path)
    x = torch.randn(2, 128)
    assert sqnr_db(module.encode(x.cuda()).cpu(), ptekit.load(path).encode(x)) > 50
    assert ptekit.check(path).passed


def test_a_file_compiled_with_the_gpu_hidden_passes_on_it(cli, precision):
    options = "-t", find_target("cuda"), "-p", precision, "--weights", "random", "--json"
    exported = cli("export", "torchvision:resnet18", *options, env={"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(exported.stdout)["check"]["evidence"] == "not run"
    check = json.loads(cli("check", "resnet18.pte", "--json").stdout)["check"]
    assert (check["evidence"], check["passed"]) == ("ran", True)
