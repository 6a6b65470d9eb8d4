"""Tokenize with the model's own tokenizer."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from tokenizers import Tokenizer

from ptekit.errors import PtekitError, explained
from ptekit.preprocess.recipe import Medium, Recipe
from ptekit.signature import TensorSpec
from ptekit.tensors import Tensors

TokenInput = Literal["input_ids", "attention_mask", "token_type_ids"]

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
SENTENCES = (
    "The train left the station ten minutes late.",
    "I loved every minute of it, and would gladly go again.",
    "The soup was cold and the waiter was rude.",
    "How long does the battery last in winter?",
    "Prices rose by 3 percent in March, the bank said on Tuesday.",
    "She moved from Lisbon to Oslo to study marine biology.",
    "Please restart the router and try again.",
    "It is a dull story, badly told.",
    "What a wonderful view we had from the top of the hill!",
    "Water boils at a lower temperature in the mountains.",
    "Nobody answered the door, so he left the parcel with a neighbour.",
    "The team played well and deserved to win.",
)


def parse_tokenizer(text: str) -> Tokenizer:
    with explained("the tokenizer is damaged"):
        tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def whole_text(text: str) -> str:
    """Bytes that are not UTF-8 reach Python as halves of characters, which a tokenizer cannot take."""
    with explained("the text is not valid Unicode", "Pass it as UTF-8."):
        return text.encode().decode()


class TextRecipe(Recipe):
    kind: Literal["text"] = "text"
    tokenizer: str
    """The contents of a `tokenizer.json`."""
    inputs: tuple[TokenInput, ...]
    pad_id: int

    @property
    def medium(self) -> Medium:
        return "text"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return parse_tokenizer(self.tokenizer)

    def prepare(self, item: Any, spec: TensorSpec, *, may_cut: bool = False) -> Tensors:
        texts: Any = tuple(map(whole_text, (item,) if isinstance(item, str) else item))
        self._tokenizer.no_truncation()
        encoding = self._tokenizer.encode(*texts)
        length = spec.nearest((1, len(encoding)))[1]
        if len(encoding) > length:
            if not may_cut:
                raise PtekitError(f"the text has {len(encoding)} tokens, and the program takes {length}. Shorten it.")
            # The tokenizer's own truncation keeps the closing special tokens, where there is room for them.
            if length > self._tokenizer.num_special_tokens_to_add(len(texts) > 1) + 1:
                self._tokenizer.enable_truncation(length)
                encoding = self._tokenizer.encode(*texts)
            encoding.truncate(length)
        encoding.pad(length, pad_id=self.pad_id)
        return tuple(torch.tensor([getattr(encoding, _FIELDS[name])]) for name in self.inputs)

    def _make_up(self, rng: np.random.Generator, spec: TensorSpec) -> Any:
        """Some texts fill the length and some leave padding; some are pairs, for a model that tells them apart."""
        count = max(1, round(spec.sizes_at(1)[1] / 12 * rng.uniform(0.1, 1.3)))
        sentences = [SENTENCES[index] for index in rng.integers(len(SENTENCES), size=count)]
        if "token_type_ids" in self.inputs and count > 1 and rng.random() < 0.5:
            return sentences[0], " ".join(sentences[1:])
        return " ".join(sentences)
