"""ExecuTorch's OpenVINO back end, with its telemetry off. Import that back end only through this module."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any
from unittest.mock import patch

from torch import fx

from ptekit.errors import UsageError

_TELEMETRY = "openvino_telemetry"
_MIXED_DEVICES = ("AUTO", "MULTI", "HETERO", "BATCH")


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
        device = next(spec.value.decode() for spec in compile_specs if spec.key == "device")
        if device != "CPU" and device.partition(":")[0] not in _MIXED_DEVICES:
            found = import_module("openvino").Core().available_devices
            if not {device, f"{device}.0"} & set(found):
                raise UsageError(f"OpenVINO finds no device {device} here. Use one of {', '.join(found)}.")
        self._withheld: set[fx.Node] = set()

    def withhold(self, nodes: Sequence[fx.Node]) -> None:
        self._withheld.update(nodes)

    def partition(self, exported_program: Any) -> Any:
        withheld, support = self._withheld, _stock.partitioner.OpenvinoOperatorsSupport

        class Support(support):  # type: ignore[misc,valid-type]
            # OpenVINO converts it, but its list of operators leaves it out. Every masked attention has one.
            extended_support_dict = {**support.extended_support_dict, "torch.ops.aten.logical_or.default": None}  # noqa: RUF012

            def is_node_supported(self, submodules: Any, node: fx.Node) -> bool:
                return node not in withheld and super().is_node_supported(submodules, node)

        with patch.object(_stock.partitioner, "OpenvinoOperatorsSupport", Support):
            return super().partition(exported_program)
