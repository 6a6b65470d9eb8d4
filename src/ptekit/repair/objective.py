"""How far a quantized graph is from its gates, by a measure that is smooth enough to steer by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ptekit.data.batching import Sample
from ptekit.evidence import Evidence
from ptekit.isolation import running
from ptekit.making import Maker
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.quantize.simulation import simulating
from ptekit.tensors import Tensors, probabilities
from ptekit.verify.accuracy import Scoreboard
from ptekit.verify.compare import Meter, Trial, lost_channels
from ptekit.verify.gates import CHANNEL_ALLOWANCE_DB, MOST_LOST_SHARE, Criteria
from ptekit.verify.noise import still_graph

MOST_SAMPLES = 96
_MOST_BYTES = 1 << 28
# The search aims at this share of the budget, since a test set's own luck adds about as much again.
_SHARE_OF_BUDGET = 0.4
_SPARE_DB = 1.0
_CERTAIN = 0.97
_UNCOMPARABLE = 1e6


class Objective:
    def __init__(self, maker: Maker, name: str, precision: Precision, criteria: Criteria) -> None:
        self._method, self._target = maker.methods[name], maker.target
        self._maker, self._name, self._precision, self._criteria = maker, name, precision, criteria
        dataset, size = self._method.dataset, 0
        assert dataset is not None
        self._classes = dataset.reader.classes
        self._cases: list[tuple[Sample, Tensors]] = []
        with running(still_graph(self._method.rewritten).module) as run:
            for sample in islice(dataset.for_tuning(), MOST_SAMPLES):
                self._cases.append((sample, expected := run(sample.inputs)))
                if (size := size + sum(x.nbytes for x in (*sample.inputs, *expected))) > _MOST_BYTES:
                    break
        certainties = [probabilities(torch.atleast_2d(x[0])).amax(-1) for _, x in self._cases if self._classes]
        self.is_blind = bool(certainties) and float(torch.cat(certainties).mean()) > _CERTAIN
        """Whether the data has so few near ties that it hides what they would lose, as a training set does."""

    def excess(self, plan: Plan) -> float:
        """Give the loss over what is aimed at, so that 1 just passes."""
        graph = self._maker.graph(plan, self._name)
        board, trials = Scoreboard(self._method.captured, self._classes, Evidence.SIMULATED), []
        with simulating(still_graph(graph), self._precision, self._target) as run:
            for sample, expected in self._cases:
                trials.append(Trial("", sample.inputs, expected, run(sample.inputs)))
                if any(x.shape != y.shape for x, y in zip(expected, trials[-1].actual, strict=True)):
                    return _UNCOMPARABLE  # A score has crossed a threshold.
                board.add(sample, expected, trials[-1].actual)
        accuracy, criteria = board.result(self._criteria.points), self._criteria
        excesses = [self._noise_excess(trials, index) for index in range(len(trials[0].expected))]
        if accuracy is None or not board.is_informative(accuracy):
            return max(excesses)
        has_own = self._method.captured.model.metric is not None
        drop = accuracy.drop if has_own else sum(smooth_drop(x.expected[0], x.actual[0]) for x in trials) / len(trials)
        covered = 0 if criteria.min_sqnr is not None else len(excesses) if has_own else 1
        return max([drop / max(_SHARE_OF_BUDGET * criteria.points, 1e-3), *excesses[covered:]])

    def _noise_excess(self, trials: Sequence[Trial], index: int) -> float:
        least, meter = self._criteria.least_db(self._precision) + _SPARE_DB, Meter(1)
        for trial in trials:
            meter.add(trial.expected[index : index + 1], trial.actual[index : index + 1])
        lost, count, _ = lost_channels(trials[:8], index, least - CHANNEL_ALLOWANCE_DB)
        return max(math.pow(10, min(least - meter.sqnr_db()[0], 60) / 10), 4.0 * (lost > MOST_LOST_SHARE * count))


def smooth_drop(expected: Tensor, actual: Tensor) -> float:
    """Estimate the points of top-1 that are lost, from how far the class probabilities move.

    If the model is calibrated and the errors of its scores are small and unbiased, that is about half their divergence.
    """
    before, after = (probabilities(torch.atleast_2d(x)).clamp(min=1e-9) for x in (expected, actual))
    return 50 * float((before * (before / after).log()).sum(-1).nan_to_num(20).mean())
