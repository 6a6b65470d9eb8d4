import pytest
import torch
from support import Function, convnet, is_in_flatbuffer, needs, program_of, reasons
from torch import nn

import ptekit
from ptekit.targets.ethos_u import EthosU

pytestmark = needs(EthosU())


def export(model, shape=(1, 3, 8, 8), **options):
    data = list(torch.randn(8, *shape))
    return ptekit.export(
        model, (data[0],), **{"target": "ethos-u:u55-128", "precision": "int8", "data": data} | options
    )


def test_the_chips_are_velas():
    from ethosu.vela.architecture_features import Accelerator

    assert [f"ethos-{chip}" for chip in EthosU.chips()] == [x.value for x in Accelerator]


def test_vela_compiles_what_the_reference_model_ran():
    program = export(convnet(), dump_delegates=True)
    report = program.report
    assert (report.evidence, report.check.passed) == ("intermediate checked", True)
    assert report.check.outputs[0].simulation_db > 30
    assert [x.id for x in program_of(program.buffer).execution_plan[0].delegates] == ["EthosUBackend"]
    compiled, tosa = (program.companions[f".delegate0.{suffix}"] for suffix in ("bin", "tosa"))
    assert (
        compiled.startswith(b"vela_bin_stream") and is_in_flatbuffer(program.buffer, compiled) and tosa[4:8] == b"TOSA"
    )
    assert f"{report.estimate.cycles:,} cycles" in str(report) and "by Vela" in report.to_html()
    with pytest.raises(ptekit.PtekitError, match="only on a chip"):
        ptekit.load(program)


def test_the_estimate_follows_the_chip_and_the_board():
    model, shape = nn.Conv2d(32, 32, 3), (1, 32, 16, 16)
    small, large = (export(model, shape, target=f"ethos-u:u55-{size}").report.estimate for size in (32, 256))
    assert small.cycles > 32 * 32 * 9 * 14 * 14 / 32 > large.cycles and large.sram_bytes >= 32 * 16 * 16
    slow = export(model, shape, compile_specs={"system_config": "Ethos_U55_Deep_Embedded"}).report.estimate
    assert "200 MHz" in slow.assuming and slow.ms == pytest.approx(slow.cycles / 200e3, rel=0.01)
    with pytest.raises(ptekit.PtekitError, match="Nearest: memory_mode"):
        export(model, shape, compile_specs={"memorymode": "Sram_Only"})


def test_each_partition_has_its_own_intermediate_and_the_cpu_its_reason():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, (1, 3)), nn.Conv2d(8, 4, 1))
    report = export(model, precision=None, target="ethos-u:u85-256", keep_on_cpu="1").report
    assert report.precision == "a16w8" and report.check.passed and report.delegation.partitions == 2
    report = export(nn.Sequential(nn.Linear(8, 8), Function(lambda x: (x, x > 0))), (1, 8)).report
    assert "bool output" in reasons(report)["aten::gt"]


@pytest.mark.parametrize("specs", [{"max_scratch_size": "2MB"}, {"extra_flags": "--no-such-flag"}])
def test_a_mistaken_compile_spec_is_not_blamed_on_the_model(specs):
    options = {"target": "ethos-u:u55-128", "precision": "int8", "data": "random", "compile_specs": specs}
    with pytest.raises(ptekit.PtekitError, match="refuses the") as refusal:
        ptekit.export(torch.nn.Linear(8, 8), (torch.randn(1, 8),), **options)
    assert "at fault" not in str(refusal.value)
