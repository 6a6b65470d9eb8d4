"""Operators that stand for attention with a cache, from capture until the end of lowering.

A graph with these has no state, so it is rewritten, quantized and partitioned like any other. They compute nothing
themselves: `lowering/caches.py` makes them ExecuTorch's LLM operators, and `language/whole.py` plain PyTorch.
Queries, keys and values are [1, tokens, heads, width], and `start` holds the position of the first token.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("ptekit", "DEF")


def _define(schema: str, length: int | None = None) -> Any:
    """Each result has the shape of the first argument, or that with `length` tokens."""

    def shape_only(x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape if length is None else (x.shape[0], length, *x.shape[2:]))

    name = _library.define(schema)
    _library.impl(name, shape_only, "Meta")
    return getattr(torch.ops.ptekit, name).default


ATTEND = _define(
    "attend(Tensor query, Tensor key, Tensor value, Tensor start, Tensor? bias, int slots, float scale, float? cap)"
    " -> Tensor"
)
"""Add the keys and values to this call's own cache of `slots` tokens, and attend to all so far.

It is causal, unless `bias` [1 or heads, tokens, slots] is given to add to the scores. `cap` squashes them with tanh.
"""
REMEMBER = _define("remember(Tensor states, Tensor[] keys_and_values, int slots) -> Tensor")
"""Keep each decoder layer's keys and values of an encoder's `states`, which pass through."""
RECALL = _define("recall(Tensor query, int layer, float scale) -> Tensor")
"""Attend to what another method remembered."""
LAST = _define("last(Tensor states) -> Tensor", length=1)
"""Keep the last token, since only its scores are wanted."""
