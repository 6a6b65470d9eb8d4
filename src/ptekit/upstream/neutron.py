"""Use ExecuTorch's NXP back end without NXP's SDK, and see what it hands to the compiler."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch import fx

from ptekit.nodes import operator_name
from ptekit.runtime.litert import Intermediate
from ptekit.tensors import tensors_in

if TYPE_CHECKING:
    from torchao.quantization.pt2e.quantizer import Quantizer

_SDK = "eiq_neutron_sdk"
# All that ExecuTorch asks of the SDK before compiling. Version 2 is the N3 hardware. Not compared with the SDK's own.
_CHIPS = {"imxrt700": SimpleNamespace(name="imxrt700", subsystem=False, hwVersion=2, numMacs=8)}


@contextmanager
def sdk_or_chip_facts() -> Iterator[None]:
    """The back end cannot be imported without the SDK, although only its last step needs the compiler."""
    if find_spec(_SDK) is None:
        sys.modules[_SDK] = facts = ModuleType(_SDK)
        vars(facts).update(
            neutron_compiler=SimpleNamespace(getNeutronTarget=_CHIPS.get),
            neutron_library_utils=SimpleNamespace(isNeutronTarget=_CHIPS.__contains__, getNeutronTargets=_CHIPS.values),
        )
        try:
            import_module("executorch.backends.nxp.backend.neutron_compiler_manager")
        finally:
            del sys.modules[_SDK]  # Nobody else may take it for the SDK.
    yield


def sound_quantizer(chip: str, *, training: bool) -> Quantizer:
    """NeutronQuantizer clips both factors of a product to ±0.5, and marks integers, which cannot be converted."""
    from executorch.backends.nxp.backend.neutron_target_spec import NeutronTargetNeutronC, NeutronTargetSpec
    from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer, act_qspec
    from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

    def is_float(node: fx.Node) -> bool:
        return all(x.is_floating_point() for x in tensors_in(node.meta.get("val"))[:1])

    def range_of(node: fx.Node) -> Any:
        is_marked = getattr(node.meta.get("quantization_annotation"), "output_qspec", None) is not None
        return SharedQuantizationSpec(node) if is_marked else act_qspec(training)

    class Sound(NeutronQuantizer):  # type: ignore[misc]
        def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
            for node in super().annotate(model).graph.nodes:
                marks = node.meta.get("quantization_annotation")
                if marks and not all(map(is_float, [node, *marks.input_qspec_map])):
                    del node.meta["quantization_annotation"]
                elif marks and operator_name(node) == "aten::mul":
                    marks.input_qspec_map = {factor: range_of(factor) for factor in marks.input_qspec_map}
            return model

    class FusingOnlyClips(NeutronTargetNeutronC):  # type: ignore[misc]
        """A layer that is fused with its activation gets that one's range, which cuts off a curve's input."""

        @staticmethod
        def is_supported_fused_activation__aten(node: fx.Node) -> bool:
            is_curve = operator_name(node).rstrip("_") in ("aten::sigmoid", "aten::tanh")
            return not is_curve and NeutronTargetNeutronC.is_supported_fused_activation__aten(node)

    spec = NeutronTargetSpec(chip)
    spec.neutron_target_info = FusingOnlyClips()
    return Sound(spec, is_qat=training)


class TfliteOnlyBackend(BackendDetails):  # type: ignore[misc]
    """Stops where the compiler would start. No runtime knows this name, and the payload is empty."""

    @staticmethod
    def preprocess(edge_program: Any, compile_specs: Any) -> PreprocessResult:
        from executorch.backends.nxp.nxp_backend import NeutronBackend

        return NeutronBackend.preprocess(edge_program, compile_specs)


class _Converted(Exception):
    pass


@contextmanager
def keeping_intermediates(partitioner: Any, *, compiles: bool) -> Iterator[None]:
    """ExecuTorch gives the TFLite models out only after compiling, and only through a path that enters the file."""
    from executorch.backends.nxp import nxp_backend
    from executorch.backends.nxp.backend.data_format import DataFormat

    stock_preprocess, made = nxp_backend.NeutronBackend.preprocess, []

    class Converter(nxp_backend.EdgeProgramToIRConverter):  # type: ignore[misc]
        def convert_program(self, *args: Any, **kwargs: Any) -> Any:
            model, formats, _ = result = super().convert_program(*args, **kwargs)
            flags = (
                tuple(x is DataFormat.CHANNELS_LAST for x in formats[side].values()) for side in ("inputs", "outputs")
            )
            made.append(Intermediate(model, *flags))
            if not compiles:
                raise _Converted
            return result

    def preprocess(edge_program: Any, compile_specs: Any) -> PreprocessResult:
        result = PreprocessResult(b"")
        with suppress(_Converted):
            result = stock_preprocess(edge_program, compile_specs)
        result._delegate_info_meta = made.pop()
        return result

    if not compiles:
        partitioner.delegation_spec = partitioner.delegation_spec._replace(backend_id=TfliteOnlyBackend.__name__)
    with (
        patch.object(nxp_backend, "EdgeProgramToIRConverter", Converter),
        patch.object(nxp_backend.NeutronBackend, "preprocess", staticmethod(preprocess)),
    ):
        yield


def refusal(node: fx.Node) -> str | None:
    """The partitioner logs no reasons, but leaves marks on the nodes from which they follow."""
    from executorch.backends.nxp.neutron_partitioner import NXP_DO_NOT_DELEGATE, supported_ops

    if node.target not in supported_ops:
        return None
    if node.meta.get(NXP_DO_NOT_DELEGATE):
        return "Neutron cannot run it in a partition with these neighbours, or with none"
    if "cluster" not in node.meta:
        return "not quantized, and Neutron computes only in int8"
    return "Neutron does not take these shapes or arguments"
