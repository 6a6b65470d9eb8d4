"""Perplexity and word error rate, before and after export."""

from __future__ import annotations

import math
import unicodedata
from dataclasses import dataclass, field

import regex
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from ptekit.evidence import Evidence
from ptekit.language.eager import Passage
from ptekit.report import Accuracy

ONE_SIDED_Z = 1.645  # 95%.
_MOST_NATS = 50.0
# Scripts that have no spaces count by the character.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"(?=\w){_UNSPACED}\p{{M}}*|(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}\p{{M}}])+")


def divergences(expected: Tensor, actual: Tensor) -> Tensor:
    """For each row of scores: by how much the surprise grows, on text that follows the float model's own chances."""
    before, after = expected.log_softmax(-1), actual.log_softmax(-1)
    return (before.exp() * (before - after)).sum(-1).nan_to_num(_MOST_NATS, _MOST_NATS)


@dataclass
class Perplexity:
    surprises: list[Tensor] = field(default_factory=list)
    is_real: bool = True

    def add(self, passage: Passage, expected: Tensor, actual: Tensor) -> None:
        self.is_real &= passage.is_real
        before = expected.log_softmax(-1)
        if passage.is_real:
            following = passage.tokens[passage.scored_from :, None]
            pair = [-x.gather(1, following)[:, 0] for x in (before, actual.log_softmax(-1))]
        else:
            pair = [entropy := torch.special.entr(before.exp()).sum(-1), entropy + divergences(expected, actual)]
        self.surprises.append(torch.stack(pair, 1).double().nan_to_num(_MOST_NATS, _MOST_NATS))

    def result(self, evidence: Evidence, max_drop: float) -> Accuracy:
        surprises = torch.cat(self.surprises)
        losses = surprises[:, 1] - surprises[:, 0]
        # One made-up loss of a nat keeps the interval honest on few real tokens.
        reach = ONE_SIDED_Z * math.sqrt(float((losses - losses.mean()).square().sum()) + self.is_real) / len(losses)
        before, after = surprises.mean(0).clamp(max=_MOST_NATS).exp().tolist()
        low, high = (round(100 * math.expm1(min(float(losses.mean()) + x, _MOST_NATS)), 3) for x in (-reach, reach))
        return Accuracy(
            metric="perplexity" if self.is_real else "estimated perplexity",
            scale="relative",
            labelled=self.is_real,
            evidence=evidence,
            samples=len(losses),
            before=round(before, 4),
            after=round(after, 4),
            drop_interval=(low, high),
            max_drop=max_drop,
        )


@dataclass
class WordErrors:
    """Letter case and punctuation do not count. With no transcript, the float model's own stands in."""

    counts: list[tuple[int, int, int]] = field(default_factory=list)
    """The words of each recording, and the errors before and after."""
    is_labelled: bool = True

    def add(self, transcript: str | None, before: str, after: str) -> None:
        self.is_labelled &= transcript is not None
        right = _words(before if transcript is None else transcript)
        self.counts.append((len(right), *(Levenshtein.distance(right, _words(x)) for x in (before, after))))  # type: ignore[arg-type]

    def result(self, evidence: Evidence, max_drop: float) -> Accuracy:
        words, before, after = torch.tensor(self.counts, dtype=torch.float64).T
        total, losses = max(float(words.sum()), 1), after - before
        mean = float(losses.sum()) / total
        # Errors come in runs, so they vary between recordings, and at least as much as counts of rare events do.
        variance = max(float((losses - mean * words).square().sum()), float(losses.abs().sum()), 1)
        reach = ONE_SIDED_Z * math.sqrt(variance) / total
        return Accuracy(
            metric="word error rate" if self.is_labelled else "word error rate against the float model",
            scale="errors",
            labelled=self.is_labelled,
            evidence=evidence,
            samples=len(self.counts),
            before=round(100 * float(before.sum()) / total, 3),
            after=round(100 * float(after.sum()) / total, 3),
            drop_interval=(round(100 * (mean - reach), 3), round(100 * (mean + reach), 3)),
            max_drop=max_drop,
        )


def _words(text: str) -> list[str]:
    return list(_WORD.findall(regex.sub("['\u2019]", "", unicodedata.normalize("NFC", text).casefold())))
