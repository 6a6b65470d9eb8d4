"""The task metric before and after export, and whether the loss is clear of sampling noise."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ptekit.capture import Captured
from ptekit.data.batching import Sample
from ptekit.data.labels import Classes
from ptekit.errors import explained
from ptekit.evidence import Evidence
from ptekit.report import Accuracy
from ptekit.tensors import Tensors, probabilities
from ptekit.verify.text_metrics import ONE_SIDED_Z, WordErrors

FEW_SAMPLES = 30
# A model that is no further than this from chance toward perfect has nothing to lose, so its metric shows nothing.
_LEAST_SKILL = 0.1


@dataclass
class Scoreboard:
    captured: Captured
    classes: Classes | None
    evidence: Evidence
    labelled: list[tuple[float, float]] = field(default_factory=list)
    estimated: list[tuple[float, float]] = field(default_factory=list)
    words: WordErrors = field(default_factory=WordErrors)
    calls: int = 0

    @property
    def has_metric(self) -> bool:
        return bool(self.captured.model.metric or self.classes or self.captured.model.alphabet)

    def add(self, sample: Sample, expected: Tensors, actual: Tensors) -> None:
        self.calls += 1
        if alphabet := self.captured.model.alphabet:
            for row in range(sample.rows or len(expected[0])):
                texts = (alphabet.read(x[0][row].argmax(-1).tolist()) for x in (expected, actual))
                label = sample.labels[row] if sample.labels and row < len(sample.labels) else None
                self.words.add(label if isinstance(label, str) else None, *texts)
            return
        if self.captured.model.metric:
            if sample.labels is not None:
                self.labelled += zip(self._own_scores(sample, expected), self._own_scores(sample, actual), strict=True)
            return
        if self.classes is None:
            return
        before, after = (torch.atleast_2d(outputs[0])[: sample.rows] for outputs in (expected, actual))
        picks = torch.stack([before.argmax(-1), after.argmax(-1)], dim=1)
        if sample.labels is not None and len(sample.labels) == len(picks):
            self.labelled += (picks == torch.tensor(sample.labels)[:, None]).float().tolist()
        elif self.classes.names:
            # Counting every changed prediction as a loss would overstate it severalfold, since most are near ties.
            # If the float model is calibrated, its probability for a class is the chance that the class is right.
            self.estimated += probabilities(before).gather(1, picks).tolist()

    def result(self, max_drop: float, unseen_calls: int = 0) -> Accuracy | None:
        """`unseen_calls` counts the first ones, whose samples served neither calibration nor the search."""
        if self.words.counts:
            return self.words.result(self.evidence, max_drop)
        is_labelled = len(self.labelled) >= len(self.estimated)
        scores = torch.tensor(self.labelled if is_labelled else self.estimated, dtype=torch.float64)
        if not len(scores):
            return None
        count = len(scores) * unseen_calls // self.calls if unseen_calls < self.calls else 0
        unseen = self._accuracy(scores[:count], is_labelled, max_drop) if count >= FEW_SAMPLES else None
        return self._accuracy(scores, is_labelled, max_drop).model_copy(update={"unseen": unseen})

    def _accuracy(self, scores: Tensor, is_labelled: bool, max_drop: float) -> Accuracy:
        # Agresti and Min's interval: two made-up pairs keep it honest when few samples, or none, differ.
        losses, count = scores[:, 0] - scores[:, 1], len(scores) + 2
        mean = float(losses.sum()) / count
        reach = ONE_SIDED_Z * math.sqrt(((float(losses.square().sum()) + 1) / count - mean**2) / count)
        before, after = (100 * scores.mean(0)).tolist()
        own = self.captured.model.metric
        return Accuracy(
            metric=getattr(own, "__name__", "metric") if own else "top-1" if is_labelled else "estimated top-1",
            labelled=is_labelled,
            evidence=self.evidence,
            samples=len(scores),
            before=round(before, 3),
            after=round(after, 3),
            drop_interval=(round(100 * (mean - reach), 3), round(100 * (mean + reach), 3)),
            max_drop=max_drop,
        )

    def is_informative(self, accuracy: Accuracy) -> bool:
        if accuracy.scale == "errors":
            return accuracy.before < 100 * (1 - _LEAST_SKILL) and any(words for words, _, _ in self.words.counts)
        chance = 1 / self.classes.count if self.classes else 0
        return accuracy.before / 100 > chance + _LEAST_SKILL * (1 - chance) * bool(self.classes)

    def _own_scores(self, sample: Sample, outputs: Tensors) -> list[float]:
        metric, layout, labels = self.captured.model.metric, self.captured.signature.outputs, sample.labels
        assert metric is not None and labels is not None
        is_by_row = len(labels) > 1 or sample.rows is not None
        rows = [[x[row : row + 1] if is_by_row and x.ndim else x for x in outputs] for row in range(len(labels))]
        with explained("the model's metric failed", "It must take one result and its label, and return a number."):
            return [float(metric(layout.build(iter(row)), label)) for row, label in zip(rows, labels, strict=True)]
