"""The float model itself, as transformers runs it: what a generating program is judged against."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ptekit.language.spec import Generation


@dataclass(frozen=True)
class Passage:
    """A run of tokens from the start of the context, and what an encoder read before it."""

    tokens: Tensor
    source: Tensor | None = None
    scored_from: int = 1
    """The tokens before this one are given, not predicted."""
    is_real: bool = False
    """Whether people wrote it, rather than the model."""

    @property
    def rows(self) -> Tensor:
        """The positions whose scores predict a token."""
        return torch.arange(self.scored_from - 1, len(self.tokens) - 1)


@dataclass(frozen=True, eq=False)
class LanguageModel:
    module: Any
    spec: Generation

    def scores(self, passage: Passage, rows: Tensor) -> Tensor:
        """Give the scores at these positions, from one pass with no cache."""
        from ptekit.language.stepping import keeping_rows

        tokens, source = passage.tokens[None], passage.source
        with keeping_rows(self.module, lambda x: x[:, rows]):
            if source is None:
                return self.module(tokens, use_cache=False).logits[0]  # type: ignore[no-any-return]
            encoded = self.module.get_encoder()(source)
            return self.module(decoder_input_ids=tokens, encoder_outputs=encoded, use_cache=False).logits[0]  # type: ignore[no-any-return]


class EagerEngine:
    """Steps through a text with transformers' own cache. Its tokens may be a batch."""

    def __init__(self, model: LanguageModel) -> None:
        self.spec, self._module = model.spec, model.module
        self._state: dict[str, Any] = {}
        self._earlier = torch.empty(0)

    def encode(self, source: Tensor) -> None:
        self._state["encoder_outputs"] = self._module.get_encoder()(source)

    def step(self, tokens: Tensor, position: int) -> Tensor:
        if not self.spec.has_cache:
            self._earlier = torch.cat([self._earlier, tokens], 1) if position else tokens
            return self._module(self._earlier, use_cache=False).logits[:, -1]  # type: ignore[no-any-return]
        if not position:
            self._state.pop("cache", None)
        name = "decoder_input_ids" if self.spec.has_encoder else "input_ids"
        result = self._module(**{name: tokens}, **self._state, use_cache=True)
        self._state["cache"] = result.cache
        return result.logits[:, -1]  # type: ignore[no-any-return]
