import os
from contextlib import nullcontext

import pytest
import torch
from support import Faulty, Function, convnet, mlp, on
from torch import nn
from torch.export import Dim

import ptekit
from ptekit import testing
from ptekit.targets import find_target
from ptekit.testing import StageType, Tester

DELEGATE = "torch.ops.higher_order.executorch_call_delegate"
EDGE_RELU = "executorch_exir_dialects_edge__ops_aten_relu_default"
IMAGE = (torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(1)),)
ROW = (torch.randn(2, 16, generator=torch.Generator().manual_seed(1)),)


def finish(tester, **options):
    return tester.to_edge_transform_and_lower().to_executorch().serialize().run_method_and_compare_outputs(**options)


def test_a_harness_test_moves_over(tmp_path):
    statistics, model = [], mlp().train()
    tester = (
        Tester(model, ROW, ({0: Dim("n", max=8)},))
        .export()
        .check_count({"torch.ops.aten.linear.default": 2})
        .check_node_count({torch.ops.aten.relu.default: 1})
        .to_edge_transform_and_lower()
        .check([DELEGATE])
        .check_not([EDGE_RELU])
        .dump_artifact(tmp_path / "edge.txt")
        .to_executorch()
        .serialize()
        .dump_artifact(tmp_path / "m.pte")
        .run_method_and_compare_outputs(num_runs=3, statistics_callback=statistics.append)
    )
    assert model.training and len(statistics) == 3 and "lowered_module_0" in (tmp_path / "edge.txt").read_text()
    assert (tmp_path / "m.pte").read_bytes() == tester.get_artifact()
    assert isinstance(tester.get_artifact(StageType.EXPORT), torch.export.ExportedProgram)
    with pytest.raises(RuntimeError, match="Expected to not find"):
        Tester(model, ROW).export().check_not(["aten.relu"])


@pytest.mark.parametrize("target", on("portable", "xnnpack", "qnn:SM8650"))
def test_fp16(target):
    finish(Tester(convnet(), IMAGE, target=target, precision="fp16").export())
    edge = Tester(convnet(), IMAGE, target=target, precision="fp16").export().to_edge()
    with nullcontext() if target.startswith("qnn") else pytest.raises(ptekit.PtekitError, match="is a rewrite"):
        edge.partition().to_executorch().serialize().run_method_and_compare_outputs()


@pytest.mark.parametrize("target", on("xnnpack", "qnn:SM8650", "neutron:imxrt700", "ethos-u:u55-128", "openvino"))
@pytest.mark.parametrize("is_in_two_steps", [False, True])
def test_int8(target, is_in_two_steps):
    tester = Tester(convnet(), IMAGE, target=target).quantize().check(["quantized_decomposed"]).export()
    tester = (
        tester.to_edge().check_not([DELEGATE]).partition() if is_in_two_steps else tester.to_edge_transform_and_lower()
    )
    tester.check_count({DELEGATE: 1}).run_method_and_compare_outputs()
    if find_target(target).missing_sdk():
        with pytest.raises(ptekit.PtekitError, match="SDK"):
            tester.to_executorch()
    else:
        tester.to_executorch().serialize().run_method_and_compare_outputs(num_runs=2)


@pytest.mark.parametrize("target", on("qnn:SM8650"))
def test_qnn_is_lowered_in_this_process_without_a_download(target, monkeypatch):
    from executorch.backends.qualcomm.utils import qnn_sdk_setup

    monkeypatch.setattr(qnn_sdk_setup, "_install_qnn_sdk", pytest.fail)
    monkeypatch.setattr(qnn_sdk_setup, "_sdk_ready", False)
    environment = dict(os.environ)
    Tester(mlp(), ROW, target=target).export().to_edge_transform_and_lower().check([DELEGATE])
    assert dict(os.environ) == environment


def test_neuropilot_goes_as_far_as_its_sdk_allows():
    tester = Tester(convnet(), IMAGE, target="neuropilot:mt6991", precision="a16w8").quantize().export()
    tester.run_method_and_compare_outputs(min_sqnr=35)
    if tester.target.missing_sdk():
        with pytest.raises(ptekit.PtekitError, match="NeuroPilot"):
            tester.to_edge_transform_and_lower()


def test_to_edge_alone_is_plain_and_an_etrecord_can_be_asked_for():
    plain = Tester(mlp(), ROW).export().to_edge(generate_etrecord=True).check([EDGE_RELU]).check_not([DELEGATE])
    lowered = Tester(mlp(), ROW).export().to_edge_transform_and_lower(generate_etrecord=True)
    for tester in (plain, lowered):
        assert tester.to_executorch().get_artifact().get_etrecord().edge_dialect_program is not None
        tester.serialize().run_method_and_compare_outputs()


def test_the_harnesss_partitioning_stages():
    from executorch.backends.xnnpack.partition.config.generic_node_configs import SigmoidConfig
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig

    def exported():
        return Tester(Function(lambda x: x.sigmoid().relu().double()), ROW).export()

    only_sigmoid = XnnpackPartitioner([SigmoidConfig])
    for tester in (
        exported().to_edge(testing.ToEdge()).partition(testing.Partition(only_sigmoid)),
        exported().to_edge_transform_and_lower(testing.ToEdgeTransformAndLower(partitioners=[only_sigmoid])),
    ):
        tester.check([DELEGATE, EDGE_RELU]).to_executorch(testing.ToExecutorch()).serialize()
        tester.run_method_and_compare_outputs()
    for skips in (False, True):
        stage = testing.ToEdgeTransformAndLower(edge_compile_config=EdgeCompileConfig(_skip_dim_order=skips))
        exported().to_edge_transform_and_lower(stage).check_not([EDGE_RELU]).check_count(
            {"ops_dim_order_ops": 1 - skips}
        )


def test_the_harness_still_forgets_partitioners():
    assert testing.ToEdgeTransformAndLower(partitioners=[object()]).partitioners == []


def test_passes_run_before_lowering():
    def to_tanh(program):
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.tanh.default
        program.graph_module.recompile()
        return program

    stage = testing.RunPasses(None, pass_functions=[to_tanh])
    tester = Tester(mlp(), ROW, target="portable").export().run_passes(stage).to_edge_transform_and_lower()
    with pytest.raises(AssertionError, match="float model"):
        tester.check(["aten_tanh"]).to_executorch().serialize().run_method_and_compare_outputs(min_sqnr=50)


@pytest.mark.parametrize("settings", [{"is_qat": True}, {"calibration_samples": [ROW]}, {"calibrate": False}])
@pytest.mark.parametrize("has_own_quantizer", [False, True])
def test_the_harnesss_quantize_stage(settings, has_own_quantizer):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_qat="is_qat" in settings)
    own = (xnnpack.XNNPACKQuantizer(), config) if has_own_quantizer else ()
    model = mlp()
    tester = Tester(model, ROW).quantize(testing.Quantize(*own, **settings)).export()
    tester.check_count({"dequantize_per_channel": 0} if has_own_quantizer else {"aten.linear": 2})
    assert not model.training
    if "calibrate" in settings:
        with pytest.raises(AssertionError, match="against the float model"):
            finish(tester)
    else:
        finish(tester, qtol=1)


def test_a_ruined_quantization_is_caught_although_the_file_matches_the_quantized_graph():
    stage = testing.Quantize(calibration_samples=[(0.01 * torch.randn(2, 16),)])
    tester = finish(Tester(mlp(), ROW).quantize(stage).export(), qtol=1, min_sqnr=-10)
    with pytest.raises(ptekit.CheckError, match="against the float model"):
        tester.run_method_and_compare_outputs(qtol=1)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_wrong_back_end_is_caught(is_quantized):
    tester = Tester(mlp(), ROW, target=Faulty(fault="rolled"))
    with pytest.raises(AssertionError, match="differs from the exported program"):
        finish((tester.quantize() if is_quantized else tester).export())


def test_made_up_token_ids_are_valid():
    tester = Tester(nn.Embedding(10, 4), (torch.tensor([[1, 9, 4]]),), ({1: Dim("n", max=50)},))
    made_up = tester.generate_random_inputs()
    ids = torch.cat([next(made_up)[0] for _ in range(10)], dim=1)
    assert set(ids.unique().tolist()) == set(range(1, 10)) and ids.shape[1] != 30
    finish(tester.export(), num_runs=5)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["to_edge"], r"cannot come first. Call quantize\(\) or export\(\) next"),
        (["export", "serialize"], r"after export\(\). Call to_edge\(\) or to_edge_transform_and_lower\(\)"),
        (["export", "quantize"], r"quantize\(\) cannot come after export"),
        (["run_method_and_compare_outputs"], r"Call export\(\) first"),
    ],
)
def test_a_stage_out_of_order_says_which_comes_next(steps, message):
    tester = Tester(mlp(), ROW)
    with pytest.raises(ptekit.PtekitError, match=message):
        for step in steps:
            getattr(tester, step)()


def test_a_quantized_precision_needs_its_stage():
    with pytest.raises(ptekit.PtekitError, match=r"Call quantize\(\) before export"):
        Tester(mlp(), ROW, precision="int8").export().to_edge_transform_and_lower()
