"""The passages that a generating program is rounded, steered and judged on. Without data, the model writes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptekit.capture import Captured
from ptekit.data import Dataset
from ptekit.data.batching import Sample
from ptekit.data.text import PASSAGE_TOKENS
from ptekit.graph import Graph
from ptekit.invent import invent_inputs
from ptekit.isolation import borrowed
from ptekit.language.decoding import continuation, opening
from ptekit.language.eager import EagerEngine, LanguageModel, Passage
from ptekit.language.spec import ENCODE
from ptekit.language.text import tokenizer_of
from ptekit.language.whole import whole_graph, whole_inputs
from ptekit.models import language_of
from ptekit.progress import Progress
from ptekit.quantize.exercise import Exercise

SEARCH_TOKENS = 1024
_ROUNDING_TOKENS = 8192
_MADE_UP_TOKENS = 64
# On the model's own text the loss is an expectation, which needs this many times fewer tokens.
_STEADIER = 4
_MOST_BATCHED = 64
_MOST_SOURCES = 32
_MOST_HUMS = 8  # Made-up sound teaches little, and each recording costs a pass of the encoder.


class Purpose(IntEnum):
    """Each has its own part of the data, where there is enough."""

    CHECK = 0
    SEARCH = 1
    ROUNDING = 2


class Corpus:
    def __init__(self, model: LanguageModel, dataset: Dataset | None, encoder: Captured | None) -> None:
        self.model, self.encoder = model, encoder
        self.is_noise = dataset is not None and dataset.is_random
        self.dataset = None if self.is_noise else dataset
        self._known: dict[tuple[Purpose, int], list[Passage]] = {}

    @classmethod
    def of(cls, methods: Mapping[str, Captured], datasets: Mapping[str, Dataset]) -> Corpus | None:
        """Give None unless the methods are those of a model that writes text."""
        model = language_of(captured.model for captured in methods.values())
        return cls(model, next(iter(datasets.values()), None), methods.get(ENCODE)) if model else None

    def exercises(self, graphs: Mapping[str, Graph], progress: Progress) -> list[Exercise]:
        def calls(purpose: Purpose, tokens: int) -> Iterator[Sequence[Any]]:
            return (whole_inputs(x, x.rows) for x in progress.count(self.passages(purpose, tokens), "passage"))

        whole = whole_graph({name: graph.module for name, graph in graphs.items()})
        rounding, weighing = (
            partial(calls, Purpose.ROUNDING, _ROUNDING_TOKENS),
            partial(calls, Purpose.SEARCH, SEARCH_TOKENS),
        )
        return [] if self.is_noise else [Exercise(whole, rounding, weighing, temperature=1.0)]

    @property
    def is_speech(self) -> bool:
        return getattr(self.encoder and self.encoder.model.preprocess, "medium", None) == "audio"

    @property
    def is_split(self) -> bool:
        return self.dataset is None or len(self.dataset.sources) >= len(Purpose)

    def samples(self, purpose: Purpose) -> Iterable[Sample]:
        assert self.dataset is not None
        sources, size = self.dataset.sources, max(len(self.dataset.sources) // 4, 1)
        own = sources[purpose * size :][: None if purpose is Purpose.ROUNDING else size]
        return replace(self.dataset, sources=own if self.is_split else sources)

    def passages(self, purpose: Purpose, tokens: int) -> list[Passage]:
        """Give enough to predict that many tokens. Rounding needs them all, so there the model fills up short data."""
        if (purpose, tokens) not in self._known:
            with borrowed(self.model.module):
                found = self._enough(map(self._passage, self.samples(purpose)), tokens) if self.dataset else []
                lacking = tokens // 2 - sum(len(x.rows) for x in found) if purpose is Purpose.ROUNDING else 0
                if (wanted := lacking if found or lacking else -(-tokens // _STEADIER)) > 0 and len(
                    found
                ) < _MOST_SOURCES:
                    found += self._enough(self._made_up(purpose, wanted), wanted)
            self._known[purpose, tokens] = found
        return self._known[purpose, tokens]

    def made_up_source(self, rng: np.random.Generator, fraction: float | None = None) -> Tensor | None:
        """`fraction` says how far its size is from the least to the most. By default it is short."""
        if self.encoder is None:
            return None
        (spec,) = self.encoder.signature.inputs
        shape = spec.sizes_at(rng.uniform(0.02, 0.1) if fraction is None else fraction)
        (source,) = invent_inputs(self.encoder, rng, [shape])
        if fraction is None and spec.axes and not source.is_floating_point():  # With no mask, padding would be read.
            return source[:, : max(int((source != source[0, -1]).sum()), 1) + 1]
        return source

    def _enough(self, passages: Iterable[Passage], tokens: int) -> list[Passage]:
        found = []
        for passage in islice(passages, _MOST_SOURCES if self.encoder else None):
            found.append(replace(passage, tokens=passage.tokens[: passage.scored_from + tokens]))
            if (tokens := tokens - len(passage.rows)) <= 0:
                break
        return [passage for passage in found if len(passage.rows)]

    def _passage(self, sample: Sample) -> Passage:
        (given,), spec = sample.inputs, self.model.spec
        if self.encoder is None:
            return Passage(given[0], is_real=True)
        start, label = opening(engine := EagerEngine(self.model), given), sample.labels and sample.labels[0]
        # A transcript is seldom spelt as the model would, and a number names a class.
        is_answer = isinstance(label, str) and not label.isdigit() and not self.is_speech
        answer = tokenizer_of(spec).encode(label).ids if is_answer else continuation(engine, start)
        tokens = [*start, *islice(answer, PASSAGE_TOKENS)][: spec.context]
        return Passage(torch.tensor(tokens), given, len(start), is_real=is_answer)

    def _made_up(self, purpose: Purpose, tokens: int) -> Iterator[Passage]:
        """Sample from the model, past any end token."""
        spec, rng = self.model.spec, np.random.default_rng([5, purpose])
        generator = torch.Generator().manual_seed(purpose)
        for _ in range(_MOST_HUMS) if self.is_speech else count():
            engine, source = EagerEngine(self.model), self.made_up_source(rng)
            if source is None:
                rows = min(-(-tokens // _MADE_UP_TOKENS), _MOST_BATCHED)
                # Early tokens of a vocabulary are the common ones.
                text = torch.from_numpy(rng.integers(max(spec.vocabulary // 8, 1), size=(rows, 1)))
            else:
                text = torch.tensor([opening(engine, source)])
            given, position = text.shape[1], 0
            while text.shape[1] < min(given + _MADE_UP_TOKENS, spec.context):
                chances, position = engine.step(text[:, position:], position).softmax(-1), text.shape[1]
                draws = torch.rand(len(text), 1, generator=generator)  # multinomial draws a number for every class.
                text = torch.cat([text, torch.searchsorted(chances.cumsum(1), draws).clamp(max=spec.vocabulary - 1)], 1)
            yield from (Passage(row, source, given) for row in text)
