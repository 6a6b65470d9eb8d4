"""ExecuTorch's OpenVINO back end, with its telemetry off. Import that back end only through this module."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from torch import fx

if TYPE_CHECKING:
    from torchao.quantization.pt2e.quantizer import Quantizer

_TELEMETRY = "openvino_telemetry"


def _back_end() -> Any:
    """OpenVINO reports its own import to Intel, and NNCF each use. Without this package both take a stub, for good."""
    was_loaded = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_module("executorch.backends.openvino")
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update({_TELEMETRY: was_loaded} if was_loaded else {})


_stock = _back_end()


class SelectivePartitioner(_stock.OpenvinoPartitioner):  # type: ignore[misc,name-defined]
    """The stock one looks at its `op_names_to_skip` only for operations that it has already refused."""

    def __init__(self, compile_specs: Any) -> None:
        super().__init__(compile_specs)
        self._withheld: set[fx.Node] = set()

    def withhold(self, nodes: Sequence[fx.Node]) -> None:
        self._withheld.update(nodes)

    def partition(self, exported_program: Any) -> Any:
        withheld = self._withheld

        class Support(_stock.partitioner.OpenvinoOperatorsSupport):  # type: ignore[misc,name-defined]
            def is_node_supported(self, submodules: Any, node: fx.Node) -> bool:
                return node not in withheld and super().is_node_supported(submodules, node)

        with patch.object(_stock.partitioner, "OpenvinoOperatorsSupport", Support):
            return super().partition(exported_program)


def sound_quantizer() -> Quantizer:
    from executorch.backends.openvino.quantizer import OpenVINOQuantizer, QuantizationMode

    return OpenVINOQuantizer(mode=QuantizationMode.INT8_MIXED)
