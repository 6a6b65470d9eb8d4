import json

import pytest
import torch
from support import Attention, convnet, needs, program_of, sqnr_db

import ptekit
from ptekit.targets.openvino import Openvino

pytestmark = needs(Openvino())


def test_attention_with_dynamic_shapes_is_one_delegate():
    module = Attention().eval()
    program = ptekit.export(module.as_model(), target="openvino")
    assert program.report.evidence == "ran" and not program.report.delegation.on_cpu
    assert [x.id for x in program_of(program.buffer).execution_plan[0].delegates] == ["OpenvinoBackend"]
    x, mask = torch.randn(3, 20, 32), torch.rand(3, 20) > 0.3
    assert sqnr_db(module(x, mask), ptekit.load(program)(x, mask=mask)) > 80


def test_int8_stores_integers():
    model, data = torch.nn.Sequential(torch.nn.LayerNorm(256), torch.nn.Linear(256, 256)), list(torch.randn(8, 4, 256))
    report = ptekit.export(model, (data[0],), target="openvino", precision="int8", data=data).report
    assert report.check.passed and report.size_bytes < 2 * 256 * 256
    with pytest.raises(ptekit.PtekitError, match="Leave out --quantized-io"):
        ptekit.export(convnet(), target="openvino", precision="int8", data=data, quantized_io=True)


def test_the_telemetry_package_is_never_imported(cli, tmp_path):
    (tmp_path / "spy").mkdir()
    (tmp_path / "spy/openvino_telemetry.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\nraise ImportError")
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Linear(8, 8), (torch.randn(1, 8),)")
    options = "-t", "openvino", "-p", "int8", "--data", "random"
    done = cli("export", "net.py:build", *options, env={"PYTHONPATH": str(tmp_path / "spy")})
    assert done.returncode == 0 and not (tmp_path / "imported").exists()


def test_the_stock_partitioner_still_ignores_names_to_skip_and_lacks_logical_or():
    from executorch.exir.dialects._ops import ops

    from ptekit.upstream.openvino import _stock

    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    relu, either = (graph.call_function(op.default, (x,)) for op in (ops.edge.aten.relu, ops.edge.aten.logical_or))
    support = _stock.partitioner.OpenvinoOperatorsSupport(op_names_to_skip={relu.name})
    assert support.is_node_supported(None, relu) and not support.is_node_supported(None, either)


def test_int8_does_not_saturate_on_a_cpu_without_vnni(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "def build():\n"
        "    torch.nn.init.uniform_((layer := torch.nn.Conv2d(32, 32, 3)).weight, 0.8, 1)\n"
        "    return layer, (torch.rand(1, 32, 8, 8),)"
    )
    options = "-t", "openvino", "-p", "int8", "--data", "random", "--json"
    report = json.loads(cli("export", "net.py:build", *options, env={"ONEDNN_MAX_CPU_ISA": "AVX2"}).stdout)
    assert report["check"]["passed"] and not report["plan"]["keep_float"]


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ptekit.PtekitError, match="finds no device TPU"):
        ptekit.export(torch.nn.Linear(8, 8), (torch.randn(1, 8),), target="openvino", compile_specs={"device": "TPU"})
