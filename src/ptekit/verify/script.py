"""The calls that try a generating program: prompts, single steps up to the last slot, and a second prompt."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from ptekit.language.eager import Passage
from ptekit.language.text import tokenizer_of
from ptekit.preprocess.text import SENTENCES
from ptekit.quantize.corpus import Corpus

_PROMPT, _STEPS, _STEPS_AT_THE_END = 7, 16, 6
_SECOND_PROMPT, _SECOND_STEPS = 37, 6


@dataclass(frozen=True)
class Scene:
    """A passage, and how it is cut into calls."""

    passage: Passage
    ends: tuple[int, ...]

    @property
    def rows(self) -> torch.Tensor:
        return torch.tensor(self.ends) - 1

    def calls(self) -> Iterator[tuple[str, torch.Tensor, int]]:
        for start, end in pairwise((0, *self.ends)):
            name = f"the step at position {start}" if end - start == 1 else f"tokens {start} to {end - 1} in one call"
            yield name, self.passage.tokens[None, start:end], start


def scenes(corpus: Corpus) -> list[Scene]:
    """The second is shorter than the first in every way, so that what is left in the caches would show."""
    spec, rng = corpus.model.spec, np.random.default_rng(3)
    context, text = spec.context, _text(corpus, rng)
    if not spec.has_cache:  # Each step costs as much as a prompt.
        cuts = [1, _PROMPT, _PROMPT + 1, context]
    elif spec.longest_call == 1:
        cuts = list(range(1, context + 1))
    else:
        cuts = [*range(_PROMPT, _PROMPT + _STEPS), context // 3, *range(context - _STEPS_AT_THE_END, context + 1)]
    prompt = min(_SECOND_PROMPT if spec.longest_call > 1 else 1, context // 2)
    later = range(prompt, min(prompt + _SECOND_STEPS, context))
    first = Passage(text[torch.arange(context) % len(text)], corpus.made_up_source(rng, 1.0))
    second = Passage(text[torch.arange(later[-1]).add(len(text) // 2) % len(text)], corpus.made_up_source(rng))
    for passage in (first, second):
        passage.tokens[: len(spec.start_ids[:1])] = torch.tensor(spec.start_ids[:1])
    return [Scene(first, tuple(sorted({x for x in cuts if 0 < x <= context}))), Scene(second, tuple(later))]


def _text(corpus: Corpus, rng: np.random.Generator) -> torch.Tensor:
    """The user's own data stays out of the golden cases."""
    spec = corpus.model.spec
    if spec.tokenizer is None:
        return torch.from_numpy(rng.integers(spec.vocabulary, size=spec.context))
    sentences = " ".join(rng.choice(SENTENCES, spec.context // 8 + 8))
    return torch.tensor(tokenizer_of(spec).encode(sentences, add_special_tokens=False).ids) % spec.vocabulary
