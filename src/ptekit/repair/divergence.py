"""How far a generating program is from its budget, by how far its chances for the next token move."""

from __future__ import annotations

import math

import torch

from ptekit.isolation import borrowed
from ptekit.language.whole import whole_graph, whole_inputs
from ptekit.making import Maker
from ptekit.plan import Plan
from ptekit.quantize.corpus import SEARCH_TOKENS, Corpus, Purpose
from ptekit.quantize.simulation import simulator
from ptekit.verify.gates import Criteria
from ptekit.verify.text_metrics import divergences

# Other text loses somewhat more or less than the data's, and a measured perplexity adds its own luck.
_SHARE_OF_BUDGET = 0.6


class Divergence:
    is_blind = False

    def __init__(self, maker: Maker, corpus: Corpus, criteria: Criteria) -> None:
        self._maker = maker
        # A point of word error rate is taken for as much as the default budget of perplexity.
        is_in_points = corpus.is_speech and corpus.dataset is not None
        percent = criteria.points * Criteria().percent if is_in_points else criteria.percent
        self._aim = max(_SHARE_OF_BUDGET * math.log1p(percent / 100), 1e-5)
        passages = corpus.passages(Purpose.SEARCH, SEARCH_TOKENS)
        with borrowed(corpus.model.module):
            self._cases = [(x, corpus.model.scores(x, x.rows)) for x in passages]

    def excess(self, plan: Plan) -> float:
        maker = self._maker
        whole = whole_graph(
            {name: simulator(x, plan.precision, maker.target) for name, x in maker.graphs(plan).items()}
        )
        each = [divergences(expected, whole(*whole_inputs(x, x.rows))[0][0]) for x, expected in self._cases]
        return float(torch.cat(each).mean()) / self._aim
