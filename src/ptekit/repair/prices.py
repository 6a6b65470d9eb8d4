"""What it costs to move operations of a quantized program one step wider, by rule and not by this host's timing."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ptekit.making import Maker
from ptekit.nodes import elements, is_layer, operator_name, work
from ptekit.plan import Plan
from ptekit.report import SearchStep

# Beyond this share of the multiplications in float, the file would be quantized in name only.
MOST_FLOAT_SHARE = 0.5
# Reading and writing an element takes about as long as this many multiplications.
_STEPS_AN_ELEMENT = 24


def search_steps(maker: Maker, chosen: Plan) -> Iterator[SearchStep]:
    for plan, loss in maker.measured:
        numbers, names = maker.operations.numbers, list(maker.methods)
        narrow = Prices(maker, names, plan.model_copy(update={"widen": (), "keep_float": ()}))
        wide = Prices(maker, names, plan.model_copy(update={"widen": plan.keep_float, "keep_float": ()}))
        added = narrow.cost(numbers(plan.widen)) + wide.cost(numbers(plan.keep_float))
        yield SearchStep(
            widened=len(plan.widen),
            in_float=len(plan.keep_float),
            loss=round(min(loss, 1e9), 3),
            time=round(1 + added / narrow.whole, 3),
            is_chosen=plan == chosen,
        )


class Prices:
    def __init__(self, maker: Maker, names: Collection[str], plan: Plan) -> None:
        operations, self._target = maker.operations, maker.target
        self._nodes = dict(enumerate(operations.nodes))
        own = {number: node for number, node in self._nodes.items() if operations.refs[number].method in names}
        self._widening = maker.target.widening(plan.precision)
        self._wide = frozenset(operations.numbers(plan.widen))
        self.in_float = frozenset(operations.numbers((*plan.keep_float, *plan.keep_on_cpu)))
        self._layers = {number: work(node) for number, node in own.items() if is_layer(node)}
        self._costs = {number: self._cost(number) for number in self._nodes}
        self.whole = sum(work(node) + _STEPS_AN_ELEMENT * elements(node) for node in own.values())
        """What the program costs with nothing widened."""
        if self._widening:  # Where a wider type grows the weights, reading them is what takes the time.
            weights = sum(elements(self._nodes[number].args[1]) for number in self._layers)
            self.whole += round(_STEPS_AN_ELEMENT * self._widening.growth * weights)

    def goes_to_float(self, number: int) -> bool:
        return self._widening is None or number in self._wide

    def cost(self, move: Collection[int]) -> float:
        return 1 + sum(self._costs[number] for number in move)

    def is_allowed(self, move: Collection[int]) -> bool:
        floating = self.in_float.union(filter(self.goes_to_float, move))
        return sum(self._layers.get(number, 0) for number in floating) <= MOST_FLOAT_SHARE * sum(self._layers.values())

    def stays_quantized(self, move: Collection[int]) -> bool:
        return not any(map(self.goes_to_float, move))

    def is_free(self, move: Collection[int]) -> bool:
        """A linear layer with dynamic ranges is as fast, since it saves a conversion for the one that it adds."""
        is_dynamic = self._widening is not None and not self._widening.precision.needs_calibration
        is_linear = (operator_name(self._nodes[n]) == "aten::linear" and not self.goes_to_float(n) for n in move)
        return is_dynamic and not (self._widening and self._widening.growth) and all(is_linear)

    def _cost(self, number: int) -> float:
        """The arithmetic, the conversions and cut partitions around it, and the weights that grow."""
        node, is_float = self._nodes[number], self.goes_to_float(number)
        factor = self._widening.cost if self._widening and not is_float else self._target.float_cost
        growth = self._widening.growth if self._widening and not is_float else 1
        grown = growth * elements(node.args[1]) if is_layer(node) else 0
        return factor * work(node) + _STEPS_AN_ELEMENT * (max(factor, 1) * elements(node) + grown)
