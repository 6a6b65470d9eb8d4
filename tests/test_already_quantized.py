import copy

import pytest
import torch
from support import Faulty, Function, convnet, mlp, on, sqnr_db
from torch import nn

import ptekit
from ptekit.targets import find_target


def prepared(model, x, *, training=False, **settings):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=training, **settings)
    graph = torch.export.export(model.train(training), (x,)).module()
    observed = (prepare_qat_pt2e if training else prepare_pt2e)(graph, xnnpack.XNNPACKQuantizer().set_global(config))
    for _ in range(4):
        observed(torch.randn_like(x))
    return observed


def quantized(*args, **kwargs):
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    return move_exported_model_to_eval(convert_pt2e(prepared(*args, **kwargs)))


@pytest.mark.parametrize("training", [False, True])
def test_a_quantized_model_is_lowered_as_it_is(training):
    model = quantized(convnet(), x := torch.randn(2, 3, 8, 8), training=training)
    program = ptekit.export(model, (x,))
    assert (program.report.precision, program.report.delegation.on_cpu) == ("int8", ())
    assert "Quantize" not in program.report.seconds and "already quantized" in str(program.report)
    assert sqnr_db(model(x), ptekit.load(program)(x)) > 35


def test_a_quantized_pt2_file_needs_no_data(cli, tmp_path):
    model = quantized(mlp(), x := torch.randn(2, 16))
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "q.pt2")
    done = cli("export", "q.pt2", "-p", "int8", "--quantized-io", "--keep-on-cpu", "2")
    assert done.returncode == 0 and "input 0: int8" in done.stdout and "on request" in done.stdout, done.stderr


def test_the_precision_is_read_from_the_graph():
    model = quantized(mlp(), x := torch.randn(2, 16), is_dynamic=True)
    assert ptekit.export(model, (x,)).report.precision == "int8-dynamic"
    with pytest.raises(ptekit.PtekitError, match="already quantized to int8-dynamic, not fp32"):
        ptekit.export(model, (x,), precision="fp32")


@pytest.mark.parametrize("fault", ["rolled", "wrong_after_the_example"])
def test_a_wrong_file_of_a_quantized_model_is_caught(fault):
    model = quantized(mlp(), x := torch.randn(2, 16))
    with pytest.raises(ptekit.CheckError):
        ptekit.export(model, (x,), target=Faulty(fault=fault))


@pytest.mark.parametrize("target", on("xnnpack", "neutron:imxrt700"))
def test_a_layer_that_is_called_twice_gets_a_bias_for_each_scale(target):
    model, data = Function(lambda x, fc: fc(9 * fc(x)), fc=nn.Linear(8, 8)), list(torch.randn(16, 4, 8))
    report = ptekit.export(model, (data[0],), target=target, precision="int8", data=data, dry_run=True).report
    assert report.check.passed and not report.plan.keep_on_cpu


def test_a_model_that_is_only_prepared_is_refused():
    with pytest.raises(ptekit.PtekitError, match="convert_pt2e"):
        ptekit.export(prepared(mlp(), x := torch.randn(2, 16)), (x,))


@pytest.mark.parametrize(
    "target", on("xnnpack", "qnn:SM8650", "neutron:imxrt700", "neuropilot:mt6991", "ethos-u:u55-128", "openvino")
)
def test_training_with_the_targets_own_quantizer(target):
    model, images = convnet(), torch.randn(32, 3, 8, 8) + torch.randn(32, 3, 1, 1)
    before, labels = copy.deepcopy(model.state_dict()), images.mean((2, 3)).argmax(1)
    student = ptekit.prepare_qat(model, (images[:1],), target=target, precision="int8")
    optimizer, losses = torch.optim.Adam(student.parameters(), lr=0.03), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(student.train()(images), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2 and all(weight.grad is not None for weight in student.parameters())
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    program = ptekit.export(student.eval(), dry_run=bool(find_target(target).missing_sdk()))
    report = program.report
    assert (report.target, report.precision, report.check.passed) == (target, "int8", True)
    assert report.inputs == ("input: float32[1, 3, 8, 8]",)
    assert report.delegation is None or report.delegation.cpu_work < 0.1
    if report.evidence.is_of_the_file:
        assert sqnr_db(student(images[:1]), ptekit.load(program)(images[:1])) > 25


@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
def test_training_keeps_keywords_and_the_nesting_of_the_result(precision):
    class Net(nn.Linear):
        def forward(self, x, *, gain):
            return {"scores": super().forward(x) * gain}

    student = ptekit.prepare_qat(Net(4, 4), (torch.randn(1, 4),), {"gain": torch.ones(4)}, precision=precision)
    with pytest.raises(ptekit.PtekitError, match="seen no data"):
        ptekit.export(student)
    assert student(x := torch.randn(64, 4), gain=torch.ones(4))["scores"].shape == (64, 4)
    loaded = ptekit.load(ptekit.export(student))
    assert (
        sqnr_db(student.eval()(x[:1], gain=torch.ones(4))["scores"], loaded(x[:1], gain=torch.ones(4))["scores"]) > 25
    )


@pytest.mark.parametrize("target", on("qnn:SM8650"))
@pytest.mark.parametrize("precision", ["fp16w8", "a16w8", "a16w4", "a16w4-block"])
def test_qnns_other_types_train(target, precision):
    student = ptekit.prepare_qat(nn.Linear(64, 16), (torch.randn(1, 64),), target=target, precision=precision)
    student(torch.randn(256, 64)).sum().backward()
    report = ptekit.export(student).report
    assert (report.precision, report.delegation.on_cpu) == (precision, ())


@pytest.mark.parametrize("target", on("qnn:SM8650"))
def test_a_type_that_cannot_be_trained_is_named(target):
    with pytest.raises(ptekit.PtekitError, match="cannot train in a8w4"):
        ptekit.prepare_qat(Function(torch.relu), (torch.randn(1, 4),), target=target, precision="a8w4")
