"""Quantize some operations with a wider type than the rest."""

from __future__ import annotations

from collections.abc import Collection

from torch import fx
from torchao.quantization.pt2e.quantizer import Quantizer

from ptekit.nodes import origin, restore_origins
from ptekit.quantize.hiding import hide, is_hidden, reveal


class MixedQuantizer(Quantizer):  # type: ignore[misc]
    """Each of the two sees only its own operations."""

    def __init__(self, narrow: Quantizer, wide: Quantizer, widened: Collection[int]) -> None:
        super().__init__()
        self._narrow, self._wide, self._widened = narrow, wide, widened

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        return self._narrow.transform_for_annotation(model)  # type: ignore[no-any-return]

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        restore_origins(model.graph)
        marks = {mark for node in model.graph.nodes if not is_hidden(node) and (mark := origin(node)) is not None}
        for quantizer, others in (
            (self._wide, marks.difference(self._widened)),
            (self._narrow, marks.intersection(self._widened)),
        ):
            hide(model, others)
            quantizer.annotate(model)
            reveal(model, others)
        return model

    def validate(self, model: fx.GraphModule) -> None:
        pass
