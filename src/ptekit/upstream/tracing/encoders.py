"""Trace `nn.TransformerEncoder` with its masks, to the results that it has in eager."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules import transformer


def like_eager_encoders() -> Iterator[AbstractContextManager[Any]]:
    # It looks at a mask's values only to give attention a hint.
    yield patch.object(transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal))
    stock = nn.TransformerEncoder.forward

    def forward(
        encoder: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        is_nested = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if not is_nested or src_key_padding_mask is None or mask is not None or src.ndim != 3:
            return stock(encoder, src, mask, src_key_padding_mask, is_causal)
        # Eager skips the padding if all of it is at the ends of the rows, and leaves zeros there. A trace would not.
        is_padding = src_key_padding_mask != 0
        is_skipped = is_padding & ((is_padding.long().cumsum(1) > 0) == is_padding).all()
        with encoder.layers[-1].register_forward_hook(lambda _, __, x: x.masked_fill(is_skipped.unsqueeze(-1), 0)):
            return stock(encoder, src, None, src_key_padding_mask, is_causal)

    yield patch.object(nn.TransformerEncoder, "forward", forward)
