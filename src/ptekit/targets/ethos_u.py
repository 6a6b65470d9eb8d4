"""Arm's Ethos-U NPUs, through TOSA and Vela."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ptekit.errors import UsageError, did_you_mean, explained
from ptekit.estimate import Estimate
from ptekit.evidence import Evidence
from ptekit.precision import Precision
from ptekit.targets.base import AFTER_ATTENTION, COMMON_REWRITES, Target
from ptekit.targets.flow import Flow, Lowering, LowerOptions

if TYPE_CHECKING:
    from collections.abc import Callable

    from executorch.exir import EdgeProgramManager
    from torch import Tensor, fx
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

_MULTIPLIERS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
# The arguments of ExecuTorch's EthosUCompileSpec, each with how to read it.
_SPECS: Mapping[str, Callable[[str], Any]] = {
    "system_config": str,
    "memory_mode": str,
    "config_ini": str,
    "extra_flags": str.split,
    "max_scratch_size": int,
}


class EthosU(Target):
    name = "ethos-u"
    summary = "Arm Ethos-U NPUs, in microcontrollers"
    tested = "with Vela 5.2, and its input run on the TOSA reference model; never on a chip"
    backend_id = "EthosUBackend"
    compiler_modules = ("ptekit.upstream.ethos_u",)
    is_accelerator = True
    has_dynamic_shapes = False
    inlines_delegates = True
    check_samples = 8

    @classmethod
    def chips(cls) -> Sequence[str]:
        return [f"{family}-{count}" for family, counts in _MULTIPLIERS.items() for count in counts]

    def precisions(self) -> Sequence[Precision]:
        return Precision.A16W8, Precision.INT8

    def missing_tools(self) -> str | None:
        if not (find_spec("ethosu") and find_spec("tosa_reference_model")):
            return (
                "Vela and the TOSA tools are not installed. "
                "On Python 3.13 or older, run: pip install 'executorch[ethos-u]==1.6.0' (the extra 'ethos-u')."
            )
        return None

    def evidence(self) -> Evidence:
        return Evidence.INTERMEDIATE_CHECKED

    def tools(self) -> str | None:
        return ""

    def rewrites(self, precision: Precision) -> Sequence[str]:
        return (*COMMON_REWRITES, "bounded_attention", *AFTER_ATTENTION)

    def quantizer(self, precision: Precision, *, training: bool = False) -> Quantizer:
        from executorch.backends.arm.quantizer import arm_quantizer as arm

        is_wide = precision is Precision.A16W8
        config = arm.get_symmetric_a16w8_quantization_config if is_wide else arm.get_symmetric_quantization_config
        return arm.EthosUQuantizer(self._compile_spec({})).set_global(config(is_qat=training))

    @contextmanager
    def flow(self, program: ExportedProgram, options: LowerOptions) -> Iterator[Flow]:
        from ptekit.upstream.ethos_u import SelectivePartitioner, keeping_intermediates
        from ptekit.upstream.exir import unverified

        own = {spec.key: spec.value.decode() for spec in options.merged_specs([])}
        partitioner = SelectivePartitioner(self._compile_spec(own))
        config, finish = unverified(), partial(_finish, partitioner.refusal)
        with keeping_intermediates():
            yield Flow(program, partitioner, partitioner.withhold, edge_config=config, finish=finish)

    def _compile_spec(self, own: Mapping[str, str]) -> Any:
        from executorch.backends.arm.ethosu import EthosUCompileSpec

        if unknown := sorted(own.keys() - _SPECS.keys()):
            raise UsageError(f"{self.name} has no compile spec {unknown[0]!r}. {did_you_mean(unknown[0], _SPECS)}")
        with explained(f"{self.name} refuses the compile specs {dict(own)}", "Correct them. Sizes are in bytes."):
            return EthosUCompileSpec(f"ethos-{self.chip}", **{key: _SPECS[key](text) for key, text in own.items()})


def _finish(refusal: Callable[[fx.Node], str | None], edge: EdgeProgramManager) -> Lowering:
    from ptekit.lowering.edge import partitions_of
    from ptekit.runtime.stand_in import with_partitions_replaced
    from ptekit.upstream.exir import intermediate_of

    made = [intermediate_of(partition) for partition in partitions_of(edge)]
    return Lowering(
        edge,
        refusal,
        stand_in=with_partitions_replaced(edge.exported_program(), lambda x: partial(_run, intermediate_of(x).tosa)),
        intermediates={f".delegate{index}.tosa": own.tosa for index, own in enumerate(made)},
        estimate=_estimate([own.summary for own in made]) if made else None,
    )


def _run(tosa: bytes, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    import torch
    import tosa_reference_model as reference

    outputs, status = reference.run(tosa, [x.detach().contiguous().numpy() for x in inputs])
    if status != reference.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"the TOSA reference model ended with {status.name}")
    return [torch.from_numpy(x) for x in outputs]


def _estimate(summaries: Sequence[Mapping[str, str]]) -> Estimate:
    """Partitions run in turn, and reuse their working memory."""

    def column(name: str) -> list[float]:
        return [float(summary[name]) for summary in summaries]

    first = summaries[0]
    return Estimate(
        by="Vela",
        assuming=f"{first['system_config']}, {first['memory_mode']}, {float(first['core_clock']) / 1e6:g} MHz",
        cycles=round(sum(column("cycles_total"))),
        ms=round(1000 * sum(column("inference_time")), 4),
        sram_bytes=round(1024 * max(column("sram_memory_used"))),
    )
