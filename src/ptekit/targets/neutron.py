"""NXP's eIQ Neutron NPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ptekit.evidence import Evidence
from ptekit.precision import Precision
from ptekit.targets.base import AFTER_ATTENTION, COMMON_REWRITES, Target
from ptekit.targets.flow import Flow, Lowering, LowerOptions

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from torch import fx
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer


class Neutron(Target):
    name = "neutron"
    summary = "NXP eIQ Neutron NPUs, in microcontrollers"
    tested = "up to NXP's compiler, with its input run on LiteRT; never with NXP's SDK, or on a chip"
    backend_id = "NeutronBackend"
    is_accelerator = True
    has_dynamic_shapes = False
    partitions_without_sdk = True
    inlines_delegates = True

    @classmethod
    def chips(cls) -> Sequence[str]:
        return ("imxrt700",)

    def precisions(self) -> Sequence[Precision]:
        return (Precision.INT8,)

    def missing_tools(self) -> str | None:
        if find_spec("ai_edge_litert") is None:
            return "LiteRT is not installed. Run: pip install ai-edge-litert (the extra 'neutron')."
        return None

    def missing_sdk(self) -> str | None:
        if find_spec("eiq_neutron_sdk") is None:
            return (
                "NXP's eIQ Neutron SDK is not installed. Run pip install eiq-neutron-sdk with the --index-url of NXP's "
                "own package index, which the NXP page of ExecuTorch's manual gives. It is not on PyPI."
            )
        return None

    def evidence(self) -> Evidence:
        return Evidence.INTERMEDIATE_CHECKED

    def tools(self) -> str | None:
        return ""

    def rewrites(self, precision: Precision) -> Sequence[str]:
        return (*COMMON_REWRITES, "bounded_attention", *AFTER_ATTENTION)

    def in_process(self) -> AbstractContextManager[None]:
        from ptekit.upstream.neutron import sdk_or_chip_facts

        return sdk_or_chip_facts()

    def quantizer(self, precision: Precision, *, training: bool = False) -> Quantizer:
        from ptekit.upstream.neutron import sound_quantizer

        return sound_quantizer(str(self.chip), training=training)

    @contextmanager
    def flow(self, program: ExportedProgram, options: LowerOptions) -> Iterator[Flow]:
        from ptekit.upstream import neutron as adjustments

        with adjustments.sdk_or_chip_facts():
            from executorch.backends.nxp import neutron_partitioner, nxp_backend
            from executorch.backends.nxp.backend.neutron_target_spec import NeutronTargetSpec
            from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager

            from ptekit.upstream.exir import unverified

        def withhold(nodes: Sequence[fx.Node]) -> None:
            for node in nodes:
                node.meta[neutron_partitioner.NXP_DO_NOT_DELEGATE] = True

        specs = options.merged_specs(nxp_backend.generate_neutron_compile_spec(self.chip))
        partitioner = neutron_partitioner.NeutronPartitioner(
            specs, NeutronTargetSpec(self.chip), None, program.state_dict, nxp_backend.default_preserve_ops
        )
        config = unverified()
        with adjustments.keeping_intermediates(partitioner, compiles=self.missing_sdk() is None):
            yield Flow(program, partitioner, withhold, NeutronEdgePassManager(), config, _finish)


def _finish(edge: EdgeProgramManager) -> Lowering:
    from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
    from executorch.backends.nxp.edge_passes.remove_additional_quantize_dequantize_nodes_pass import (
        RemoveAdditionalQDQClustersPass,
    )
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    from ptekit.runtime.litert import OnLitert
    from ptekit.runtime.stand_in import with_partitions_replaced
    from ptekit.upstream.exir import intermediate_of
    from ptekit.upstream.neutron import refusal

    edge = edge.transform(NeutronEdgePassManager([RemoveAdditionalQDQClustersPass()]))
    partitions = get_lowered_backend_modules(edge.exported_program().graph_module)
    models = {f".delegate{index}.tflite": intermediate_of(part).model for index, part in enumerate(partitions)}
    stand_in = with_partitions_replaced(edge.exported_program(), lambda part: OnLitert(intermediate_of(part)))
    return Lowering(edge, refusal, stand_in=stand_in, intermediates=models)
