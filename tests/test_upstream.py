"""Each workaround is safe, and is still needed. When a "still" test fails, delete the workaround."""

import inspect
import platform
import re
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from support import Function, StockLayouts, StockPartitioner, convnet, mlp, needs, with_cuda_toolchain, without_repair
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.targets.neuropilot import Neuropilot
from ptekit.targets.neutron import Neutron
from ptekit.targets.qnn import Qnn
from ptekit.upstream.runtime import stock_runtime
from ptekit.worker import shared_worker


@pytest.fixture(autouse=True)
def runtime_first():
    stock_runtime()


def lower_as_stock(module, *inputs, dynamic_shapes=None):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(module.eval(), inputs, dynamic_shapes=dynamic_shapes)
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (convnet, (1, 3, 8, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), (1, 5, 8)),
        (lambda: nn.Sequential(nn.Conv1d(2, 2, 3), nn.Hardtanh(), nn.BatchNorm1d(2), nn.SiLU()), (1, 2, 9)),
        (
            lambda: nn.Sequential(nn.PReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")),
            (1, 1, 4, 4),
        ),
        (lambda: Function(lambda x: torch.cat([x * n for n in range(2, 9)]) @ x.t()), (2, 3)),
    ],
)
def test_skipping_idle_passes_leaves_the_bytes_the_same(build, shape):
    from ptekit.upstream.xnnpack import without_idle_passes

    module, x = build(), torch.randn(shape)
    files = []
    for context in (nullcontext(), without_idle_passes()):
        with context:
            files.append(lower_as_stock(module, x).buffer)
    assert files[0] == files[1]


def test_every_pattern_holds_the_trigger_of_its_pass():
    from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa

    from ptekit.nodes import operator_name
    from ptekit.upstream.xnnpack import PASS_TRIGGERS

    patterns = {"ConvertToSDPAPass": sdpa.get_graphs(), "ConvertToUpsampleBilinear2d": bilinear_2d.get_graphs_dict()}
    for name, graphs in patterns.items():
        assert graphs and all(PASS_TRIGGERS[name] & set(map(operator_name, graph.graph.nodes)) for graph in graphs)


def test_xnnpack_still_runs_every_pass():
    from executorch.backends.xnnpack._passes import XNNPACKPassManager

    from ptekit.upstream.xnnpack import PASS_TRIGGERS

    idle = torch.export.export(nn.Tanh(), (torch.ones(1),))
    assert PASS_TRIGGERS.keys() <= {kind.__name__ for kind in XNNPACKPassManager(idle).passes}


def test_xnnpacks_quantizer_still_traces_patterns_that_change_nothing():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer, xnnpack_quantizer_utils

    def export():
        return ptekit.export(module, (data[0],), precision="int8", data=data, max_drop=100, min_sqnr=0).buffer

    module, data = convnet(), list(torch.randn(4, 1, 3, 8, 8))
    stock = xnnpack_quantizer_utils._get_aten_graph_module_for_pattern
    with patch.object(xnnpack_quantizer_utils, stock.__name__, side_effect=stock) as tracing:
        ours = export()
        assert not tracing.called
        with patch("ptekit.upstream.xnnpack_quantizer.QuickQuantizer", xnnpack_quantizer.XNNPACKQuantizer):
            assert export() == ours and tracing.called


def test_xnnpack_still_widens_half_convolution_weights():
    module = nn.Conv2d(64, 64, 3).half()
    assert len(lower_as_stock(module, torch.randn(1, 64, 3, 3).half()).buffer) > 2 * module.weight.nbytes


def test_xnnpack_still_refuses_a_symbolic_view():
    module = Function(lambda x: x.sigmoid().view(x.shape[0], 2, 2).tanh())
    program = lower_as_stock(module, torch.randn(3, 4), dynamic_shapes=(({0: Dim("n", max=8)},),))
    assert len(program.executorch_program.execution_plan[0].delegates) == 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault has been seen only on x86-64")
def test_xnnpacks_quantized_mean_still_goes_wrong_when_the_batch_grows():
    module, data = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        list(torch.randn(8, 2, 3, 8, 8)),
    )
    options = {"dynamic_shapes": ({0: Dim("n", max=8)},), "precision": "int8", "data": data}
    try:
        with without_repair(), pytest.raises(ptekit.CheckError):
            ptekit.export(module, (data[0],), target=StockPartitioner(), **options)
    finally:
        shared_worker().stop()  # Its memory may be damaged.


def test_partitioners_still_return_no_reasons():
    from executorch.exir.backend.partitioner import PartitionResult

    assert list(inspect.signature(PartitionResult).parameters) == ["tagged_exported_program", "partition_tags"]


def test_xnnpacks_partitioner_still_cannot_skip_a_node():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    assert list(inspect.signature(XnnpackPartitioner).parameters) == [
        *("configs", "config_precisions", "per_op_mode", "verbose", "kwargs")
    ]


@pytest.mark.parametrize(
    ("target", "module", "complaint"),
    [(Neutron(), "nxp.quantizer.neutron_quantizer", "SDK not found"), (Neuropilot(), "mediatek.quantizer", "mtk_")],
)
def test_a_quantizer_still_cannot_be_imported_without_its_sdk(target, module, complaint):
    if not target.missing_sdk():
        pytest.skip("the SDK is installed")
    command = [sys.executable, "-c", f"import executorch.backends.{module}"]
    assert complaint in subprocess.run(command, capture_output=True, text=True).stderr


def test_neutrons_quantizer_still_marks_integers():
    with Neutron().in_process():
        stock = type(quantizer := Neutron("imxrt700").quantizer("int8")).__base__
    graph = torch.export.export(nn.Embedding(9, 4), (torch.tensor([1]),)).module()
    (ids,) = stock(quantizer.neutron_target_spec).annotate(graph).graph.find_nodes(op="placeholder")
    assert ids.meta["quantization_annotation"].output_qspec is not None


@needs(Qnn())
def test_qnn_still_takes_no_partitioner_and_shares_one_block_size():
    with Qnn().in_process():
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
        from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn

        quantizer = QnnQuantizer()
    assert not any("partitioner" in name for name in inspect.signature(to_edge_transform_and_lower_to_qnn).parameters)
    quantizer.set_default_quant_config(QuantDtype.use_16a4w_block)
    quantizer.set_block_size_map({"linear": (1, 16), "linear_1": (1, 32)})
    graph = quantizer.annotate(torch.export.export(mlp(), (torch.ones(1, 16),)).module()).graph
    first = graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)[0]
    weight = first.meta["quantization_annotation"].input_qspec_map[first.args[1]]
    assert weight.observer_or_fake_quant_ctr.p.keywords["block_size"] == (1, 32)


def test_qnn_still_downloads_its_sdk_and_changes_the_process(monkeypatch):
    from executorch.backends.qualcomm.utils import qnn_sdk_setup as setup

    from ptekit.upstream.qnn import contained_side_effects

    downloads = []
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    for name, value in {"_sdk_ready": False, "_vendor_is_amd": True, "_is_linux_x86": lambda: True}.items():
        monkeypatch.setattr(setup, name, value)
    monkeypatch.setattr(setup, "_install_qnn_sdk", lambda: downloads.append(1) or True)
    with contained_side_effects():
        setup.setup_qnn_sdk()
        setup.disable_mkldnn_on_amd()
        assert not torch.backends.mkldnn.enabled
    assert torch.backends.mkldnn.enabled and not downloads
    setup.setup_qnn_sdk()
    assert downloads


@with_cuda_toolchain
def test_the_stock_cuda_flow_still_needs_a_gpu():
    from executorch.backends.cuda.cuda_backend import CudaBackend

    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    with pytest.raises(RuntimeError, match=r"NVIDIA driver|No CUDA GPUs"):
        CudaBackend.move_program_to_device(torch.export.export(mlp(), (torch.randn(1, 16),)), "cuda", [])


@with_cuda_toolchain
def test_the_cuda_partitioner_still_takes_everything_and_keeps_composites_whole():
    from executorch.backends.cuda.cuda_partitioner import CudaPartitioner

    assert list(inspect.signature(CudaPartitioner.__init__).parameters) == ["self", "compile_spec"]
    program = torch.export.export(nn.GRUCell(4, 4), (torch.randn(1, 4),))
    assert torch.ops.aten.gru_cell.default in CudaPartitioner([]).ops_to_not_decompose(program)[0]


def test_inductors_convolution_kernel_still_has_no_dilation():
    from torch._inductor.kernel import conv

    assert "DILATION" not in conv.LOOP_BODY_2D


def test_stock_layouts_still_cost_launches(rig):
    """Beside the two convolutions, launches convert the input and each weight, and add the first bias."""
    module = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
    program = ptekit.export(module, (torch.randn(1, 16, 8, 8),), target=StockLayouts("sm_90"), dump_delegates=True)
    assert len(re.findall(rb"\n +call_triton_poi", program.companions[".delegate0.cpp"])) >= 4


def test_a_tied_table_is_still_stored_twice_and_a_dynamic_slice_still_left_out():
    table = nn.Embedding(512, 64)
    module, ids = (
        Function(lambda x, table: nn.functional.linear(table(x), table.weight)[:, :9], table=table),
        torch.arange(3),
    )
    sizes = [({0: Dim("length", max=8)},)]
    stock, ours = lower_as_stock(module, ids, dynamic_shapes=sizes), ptekit.export(module, (ids,), None, sizes)
    assert len(ours.buffer) < 1.2 * table.weight.nbytes < 2 * table.weight.nbytes < len(stock.buffer)
    assert "aten::slice_copy" in {x.name for x in stock.executorch_program.execution_plan[0].operators}
    assert [x.operator for x in ours.report.delegation.on_cpu] == ["aten::embedding"]


def test_choosing_a_convolutions_kernel_still_narrows_a_dynamic_length():
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x, w: nn.functional.conv1d(x, w), tracing_mode="symbolic")(
        torch.ones(1, 1, 9), torch.ones(2, 1, 3)
    )
    assert any("20480" in str(guard.expr) for guard in graph.shape_env.guards)
