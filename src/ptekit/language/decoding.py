"""The loop that writes tokens, on a file or on the eager model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Integral
from typing import Any, Protocol

import torch
from torch import Tensor

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError, UsageError, did_you_mean
from ptekit.language.spec import ENCODE, Generation
from ptekit.tensors import Tensors


class Engine(Protocol):
    spec: Generation

    def encode(self, source: Tensor) -> None: ...

    def step(self, tokens: Tensor, position: int) -> Tensor:
        """Give the scores [1, vocabulary] of what follows `tokens` [1, count], which stand from `position` on."""


class FileEngine:
    def __init__(self, spec: Generation, run: Callable[[Tensors, str], Tensors]) -> None:
        self.spec, self.run = spec, run
        self._earlier = torch.empty(0)

    def encode(self, source: Tensor) -> None:
        self.run((source,), ENCODE)

    def step(self, tokens: Tensor, position: int) -> Tensor:
        if not self.spec.has_cache:
            self._earlier = torch.cat([self._earlier, tokens], 1) if position else tokens
            return self.run((self._earlier,), FORWARD)[0][0]
        for part in tokens.split(self.spec.longest_call, 1):
            (scores,) = self.run((part, torch.arange(position, position := position + part.shape[1])), FORWARD)
        return scores[0]


def require_count(option: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
        raise UsageError(f"{option} is {value}. Give a whole number, at least 1.")


@dataclass(frozen=True)
class Sampling:
    """At a temperature of 0, the likeliest token is taken."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(
                f"--temperature is {self.temperature}. Give 0 for the likeliest text, or about 1 to sample."
            )
        require_count("--top-k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"--top-p is {self.top_p}. Give a share above 0, up to 1.")

    def picker(self) -> Callable[[Tensor], int]:
        generator = torch.Generator()
        generator.seed() if self.seed is None else generator.manual_seed(self.seed % 2**64)

        def sample(scores: Tensor) -> int:
            best = scores[0].topk(min(self.top_k or scores.shape[1], scores.shape[1]))
            chances = ((best.values - best.values[0]).double() / self.temperature).softmax(0)
            chances[1:] *= chances.cumsum(0)[:-1] < (self.top_p or math.inf)
            return int(best.indices[chances.multinomial(1, generator=generator)])

        # NumPy's argmax is many times quicker than torch's.
        return sample if self.temperature else lambda scores: int(scores.numpy().argmax())


GREEDY = Sampling()


def opening(engine: Engine, source: Tensor, language: str | None = None) -> list[int]:
    """Encode the source, and give the tokens that its answer starts with. A language that is not named is detected."""
    spec = engine.spec
    engine.encode(source)
    first, *rest = spec.start_ids
    if not spec.languages:
        return [first, *rest]
    if (language := language or spec.language) is None:
        scores = engine.step(torch.tensor([[first]]), 0)[0]
        return [first, max(spec.languages.values(), key=scores.__getitem__), *rest]
    if language.lower() not in spec.languages:
        raise UsageError(f"unknown language {language!r}. {did_you_mean(language, spec.languages)}")
    return [first, spec.languages[language.lower()], *rest]


def continuation(engine: Engine, prompt: Sequence[int], sampling: Sampling = GREEDY) -> Iterator[int]:
    """Go on until the end token, which is given too, or until the context is full."""
    spec, pick, tokens = engine.spec, sampling.picker(), list(prompt)
    if len(prompt) >= spec.context:
        raise PtekitError(
            f"the prompt has {len(prompt)} tokens, which leaves no room in the context of {spec.context}.\n"
            "  Shorten it, or export with a larger --context."
        )
    rules, position = _rules(spec), 0
    while len(tokens) < spec.context:
        scores = engine.step(torch.tensor([tokens[position:]]), position)
        banned = [*spec.suppressed, *(() if position else spec.suppressed_at_first)]
        if banned := banned + list(spec.end_ids if len(tokens) < spec.min_length else ()):
            scores[0, banned] = -math.inf
        for rule in rules:
            scores = rule(torch.tensor([tokens]), scores)
        position = len(tokens)
        tokens.append(pick(scores))
        yield tokens[-1]
        if tokens[-1] in spec.end_ids:
            return


def _rules(spec: Generation) -> list[Any]:
    """Few models have any, and transformers is slow to import."""
    settings = {
        "RepetitionPenaltyLogitsProcessor": spec.repetition_penalty != 1 and spec.repetition_penalty,
        "NoRepeatNGramLogitsProcessor": spec.no_repeat_ngram_size,
        "NoBadWordsLogitsProcessor": list(map(list, spec.bad_words)),
    }
    return [getattr(import_module("transformers"), name)(value) for name, value in settings.items() if value]
