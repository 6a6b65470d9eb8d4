"""Use MediaTek's quantizer without MediaTek's SDK."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from torch import fx

from ptekit.quantize.hiding import is_hidden

if TYPE_CHECKING:
    from torchao.quantization.pt2e.quantizer import Quantizer

_PACKAGE = "_ptekit_neuropilot"


def make_quantizer(precision: str, *, training: bool) -> Quantizer:
    package = _quantizer_package()
    config = package.qconfig.get_quant_config(package.Precision[precision], is_per_channel=True, is_qat=training)

    class Complete(package.NeuropilotQuantizer):  # type: ignore[misc,name-defined]
        """The stock class has no switch for training."""

        def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
            # It marks outputs only, so what follows an operation in float would have no range for its input.
            for node in filter(is_hidden, model.graph.nodes):
                if any(user.op != "output" and not is_hidden(user) for user in node.users):
                    package.annotator.annotate_placeholder(node, config)
            package.annotator.annotate(model.graph, config)
            return model

    return Complete()


def _quantizer_package() -> ModuleType:
    """Its parent imports the SDK. Under a name of our own, the real package stays importable where that exists."""
    if _PACKAGE not in sys.modules:
        spec = find_spec("executorch.backends.mediatek")
        assert spec is not None and spec.submodule_search_locations is not None
        sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
        sys.modules[_PACKAGE].__path__ = list(spec.submodule_search_locations)
    return import_module(f"{_PACKAGE}.quantizer")
