"""XNNPACK's quantizer, without its idle work."""

from __future__ import annotations

from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer
from torch import fx

from ptekit.nodes import operator_name


class QuickQuantizer(XNNPACKQuantizer):  # type: ignore[misc]
    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        """Stock traces twelve patterns with a batch norm on every call: seconds for each trial of a search."""
        has_norm = any("batch_norm" in operator_name(node) for node in model.graph.nodes)
        self.SUPPORTED_PATTERNS = [x for x in XNNPACKQuantizer.SUPPORTED_PATTERNS if has_norm or "_bn" not in x.name]
        return super().annotate(model)  # type: ignore[no-any-return]
