"""What a program needs beside its weights in order to write text. It travels inside the .pte."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from ptekit.errors import PtekitError
from ptekit.schema import Schema

if TYPE_CHECKING:
    from torch import Tensor

ENCODE = "encode"
LEAST_CONTEXT = 8
TOKENIZER_SUFFIX = ".tokenizer.json"


class Generation(Schema):
    context: int = Field(ge=2)
    """The most tokens of a prompt and its answer together."""
    longest_call: int = Field(ge=1)
    has_cache: bool
    """If not, `forward` takes all the tokens so far, and no positions."""
    has_encoder: bool
    vocabulary: int
    tokenizer: str | None
    """The contents of a `tokenizer.json`."""
    chat_template: str | None = None
    special_tokens: dict[str, str] = Field(default_factory=dict)
    """By the names that the template uses."""
    start_ids: tuple[int, ...] = ()
    """What an encoder-decoder model's answer starts with, or another's made-up text."""
    languages: dict[str, int] = Field(default_factory=dict)
    """If there are any, the token of one of them follows the first of `start_ids`."""
    language: str | None = None
    """The one that the model is set to, if it is not to detect it."""
    end_ids: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_at_first: tuple[int, ...] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_length: int = 0

    def require_fit(self, tokens: Tensor, positions: Tensor | None = None) -> None:
        """The runtime's kernels would write outside the cache, or fail in their own words."""
        start = 0 if positions is None else int(positions[0])
        if not 0 <= start <= self.context - tokens.shape[1]:
            raise PtekitError(
                f"{tokens.shape[1]} tokens from position {start} do not lie within the context of {self.context}.\n"
                "  Start again at position 0, or export with a larger --context."
            )

    def runner_methods(self) -> dict[str, Any]:
        """Give the constant methods that ExecuTorch's LLM runner reads."""
        numbers = {
            "get_max_seq_len": self.longest_call if self.longest_call > 1 else self.context,
            "get_max_context_len": self.context,
            "get_vocab_size": self.vocabulary,
            "use_kv_cache": self.has_cache,
            "use_sdpa_with_kv_cache": self.has_cache and self.longest_call > 1,
            "enable_dynamic_shape": self.longest_call > 1,
        }
        ends = {"get_eos_ids": list(self.end_ids)} if self.end_ids else {}
        return numbers | ends | ({"get_bos_id": self.start_ids[0]} if self.start_ids else {})


class Alphabet(Schema):
    """How to read the frames of a speech model that was trained with CTC."""

    letters: tuple[str, ...]
    """The text of each class. That of the blank is empty."""

    def read(self, classes: list[int]) -> str:
        changes = (own for own, before in zip(classes, [None, *classes], strict=False) if own != before)
        return " ".join("".join(self.letters[own] for own in changes).split())
