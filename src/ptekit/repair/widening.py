"""Search for the cheapest operations to give a wider type, so that a quantized program meets its gates."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ptekit.making import Maker
from ptekit.plan import Plan
from ptekit.repair.divergence import Divergence
from ptekit.repair.objective import Objective
from ptekit.repair.prices import Prices

if TYPE_CHECKING:
    from ptekit.quantize.tuning import Rounding

MOST_ROUNDS = 12
# Estimates add up only while the errors are small, so a round goes no further than this before measuring again.
_MOST_CUT = 8
_AIM = 0.85
# Undoing a move takes a round of its own, so only the few dearest are tried, if they are this share of the program.
_MOST_UNDONE, _DEAR_SHARE = 4, 0.01

Move = frozenset[int]


class Widener:
    def __init__(self, maker: Maker, names: Sequence[str], objective: Objective | Divergence) -> None:
        """`names` are the methods that the objective depends on."""
        self._maker, self._names, self.objective = maker, names, objective
        self.culprits: list[str] = []
        """The modules whose rounding cost most, when that was last estimated."""
        self._dear: dict[Move, float] = {}

    def search(self, plan: Plan, *, tighten: bool = False, may_float: bool = True) -> Plan:
        """`tighten` says that this plan's file fell short, whatever the simulation finds."""
        aim, last = 1.0, (math.inf, plan)
        self._dear.clear()
        for attempt in range(MOST_ROUNDS):
            excess = self._measure(plan)
            self._maker.progress.show(f"Search: plan {attempt + 1} loses {excess:.2f} times what is aimed at")
            aim = min(aim, excess / 2) if tighten and not attempt else aim
            if excess <= aim:
                plan = self._narrowed(plan, aim) if excess < _AIM * aim else plan
                break
            if not may_float and excess > _AIM * last[0]:
                return last[1]  # What is left is beyond the wider type, such as the rounding of weights.
            last = excess, plan
            prices = Prices(self._maker, self._names, plan)
            permits = prices.is_allowed if may_float else prices.stays_quantized
            if (wider := self._cut(plan, prices, min(excess / (_AIM * aim), _MOST_CUT), permits)) == plan:
                break
            plan = wider
        if self.objective.is_blind:
            prices = Prices(self._maker, self._names, plan)
            plan = self._cut(plan, prices, _MOST_CUT**2, prices.is_free)
        return plan

    def _measure(self, plan: Plan) -> float:
        self._maker.measured.append((plan, excess := self.objective.excess(plan)))
        return excess

    def _narrowed(self, plan: Plan, aim: float) -> Plan:
        """Estimates overshoot. Take back each of the dearest moves that measures as needless."""
        has_middle_step = self._maker.target.widening(plan.precision) is not None
        for move in sorted(self._dear, key=self._dear.__getitem__, reverse=True)[:_MOST_UNDONE]:
            sources = self._maker.operations.sources(sorted(move))
            floated = {kept.ref: kept.source for kept in plan.keep_float if kept.ref in sources}
            trial = plan.without("widen", sources).without("keep_float", sources)
            trial = trial.with_remedy("widen", floated if has_middle_step else {}, "accuracy")
            self._maker.progress.show("Search: trying a narrower plan")
            if self._measure(trial) <= _AIM * aim:
                plan = trial
        return plan

    def _cut(self, plan: Plan, prices: Prices, factor: float, permits: Callable[[Move], bool]) -> Plan:
        """Widen until the estimate has fallen by `factor`. Each step removes the most noise for its cost.

        An operation moves one step in a round, since only the next shows what its wider type still loses.
        """
        roundings = self._maker.roundings(plan, self._names[0])
        self._blame(roundings)
        needs = [(move, own.noise) for own in roundings if own.noise > 0 and (move := own.operations - prices.in_float)]
        goal, moved = sum(noise for _, noise in needs) / factor, Move()
        while sum(noise for _, noise in needs) > goal:
            gains = {move: sum(noise for other, noise in needs if other <= move) for move, _ in needs}
            ranked = sorted(gains, key=lambda move: -gains[move] / prices.cost(move))
            if (best := next((move for move in ranked if permits(moved | move)), None)) is None:
                break
            moved |= best
            if (cost := prices.cost(best)) > _DEAR_SHARE * prices.whole:
                self._dear[best] = cost
            needs = [(move - best, noise) for move, noise in needs if move - best]
        floated = sorted(filter(prices.goes_to_float, moved))
        sources = self._maker.operations.sources
        plan = plan.with_remedy("widen", sources(sorted(moved.difference(floated))), "accuracy")
        plan = plan.with_remedy("keep_float", leaving := sources(floated), "accuracy")
        return plan.without("widen", leaving)

    def _blame(self, roundings: Sequence[Rounding]) -> None:
        shares: Counter[str] = Counter()
        for own in (own for own in roundings if own.operations and own.noise > 0):
            ref = self._maker.operations.refs[min(own.operations)]
            shares.update({ref.module or str(ref): own.noise})
        self.culprits = [name for name, _ in shares.most_common(3)]
