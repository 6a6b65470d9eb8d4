"""Quantize and lower by a plan, and revise the plan until the vendor's compiler gets through."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ptekit.binary import FORWARD
from ptekit.capture import Captured
from ptekit.data import Dataset
from ptekit.digests import graph_digest
from ptekit.errors import NothingToQuantizeError, UnlowerableError
from ptekit.graph import Graph
from ptekit.integer_io import IntegerIo
from ptekit.lowering.bisection import find_faults
from ptekit.lowering.caller import compiles, lower, no_kernel, require_delegation, serialize
from ptekit.lowering.compiler import Archives, Lowered
from ptekit.metadata import constant_methods
from ptekit.nodes import operator_name, origin
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.progress import Progress
from ptekit.quantize import Quantized, calibration_inputs, quantize
from ptekit.quantize.corpus import Corpus
from ptekit.quantize.ends import integer_ends
from ptekit.quantize.equalization import equalize
from ptekit.quantize.exercise import Exercise
from ptekit.quantize.linears import Choice, LinearQuantizer
from ptekit.quantize.survey import Survey
from ptekit.quantize.unrepresentable import unrepresentable
from ptekit.report import Detail, SearchStep
from ptekit.reuse import reused
from ptekit.rewrites.decomposition import decompose
from ptekit.runtime.kernels import has_kernel
from ptekit.selection import Operations
from ptekit.targets.base import Target
from ptekit.targets.flow import LowerOptions
from ptekit.tensors import Tensors
from ptekit.upstream.torch_internals import is_foreign
from ptekit.verify.subject import Subject
from ptekit.worker import WorkerError

if TYPE_CHECKING:
    from torchao.quantization.pt2e.quantizer import Quantizer

    from ptekit.quantize.tuning import Rounding

_REASONS = {
    "requested": "kept there on request",
    "compiler fault": "the vendor's compiler fails on it",
    "wrong result": "the delegate computes it wrongly",
    "unrepresentable": "no one scale can hold its values",
    "accuracy": "quantizing it loses too much",
}


@dataclass(frozen=True)
class Method:
    captured: Captured
    rewritten: Graph
    dataset: Dataset | None

    def equalized(self) -> Method:
        if self.dataset is None or self.captured.precision:
            return self
        return replace(self, rewritten=equalize(self.rewritten, calibration_inputs(self.rewritten, self.dataset)))


@dataclass(frozen=True)
class Made:
    plan: Plan
    graphs: Mapping[str, Graph]
    """What went into lowering, for each method."""
    options: LowerOptions
    lowered: Lowered
    notes: tuple[str, ...] = ()
    search: tuple[SearchStep, ...] = ()
    detail: Detail | None = None


@dataclass(frozen=True)
class Maker:
    methods: Mapping[str, Method]
    operations: Operations
    target: Target
    options: LowerOptions
    quantizer: Quantizer | None
    quantized_io: bool
    bare: bool
    progress: Progress
    measured: list[tuple[Plan, float]] = field(default_factory=list)
    """The plans that the search tried, each with its loss."""
    _surveys: dict[str, Survey] = field(default_factory=dict)
    _latest: dict[str, tuple[Plan, Quantized]] = field(default_factory=dict)

    def make(self, plan: Plan, meanwhile: Callable[[Made], None] = lambda made: None) -> Made:
        """`meanwhile` is given all but the lowered program, while the worker makes that."""
        graphs, integer_io = self.graphs(plan), IntegerIo()
        if self.quantized_io:
            only = self.methods[FORWARD]
            samples = partial(self._samples, only) if only.dataset else None
            graphs[FORWARD], integer_io = integer_ends(graphs[FORWARD], samples)
        descriptions: dict[str, Any] = {} if self.bare else self._descriptions(plan)
        descriptions |= self.corpus.model.spec.runner_methods() if self.corpus else {}
        options = replace(self.options_for(plan, graphs), constant_methods=descriptions, integer_io=integer_io)
        with self.progress.stage("Lower"):
            archives = serialize(graphs, self.target, options)
            unlowered = Made(plan, graphs, options, Lowered())
            if not self.target.partitions_without_sdk and self.target.missing_sdk():
                return unlowered
            try:
                lowered = lower(archives, self.target, options, partial(meanwhile, unlowered))
            except WorkerError as error:
                if not error.is_fault:
                    raise self._with_advice(error) from None
                failure = error
            else:
                require_delegation(lowered, self.target)
                return replace(unlowered, lowered=lowered)
        for node in (node for graph in graphs.values() for node in graph.module.graph.nodes):
            if is_foreign(node) and not has_kernel(node):
                raise no_kernel(operator_name(node), origin(node))
        return self._without_faults(plan, archives, options, failure)

    @cached_property
    def corpus(self) -> Corpus | None:
        datasets = {name: method.dataset for name, method in self.methods.items() if method.dataset}
        return Corpus.of({name: method.captured for name, method in self.methods.items()}, datasets)

    def graphs(self, plan: Plan) -> dict[str, Graph]:
        """A method may have nothing to quantize, so long as another has."""
        graphs, errors = {}, []
        for name, method in self.methods.items():
            try:
                graphs[name] = self.graph(plan, name)
            except NothingToQuantizeError as error:
                graphs[name] = decompose(method.rewritten, self.operations.numbers(plan.decompose))
                errors.append(error)
        if len(errors) == len(graphs):
            raise errors[0]
        return graphs

    def options_for(self, plan: Plan, graphs: Mapping[str, Graph]) -> LowerOptions:
        reasons = (_REASONS[kept.reason] for kept in plan.keep_on_cpu)
        on_cpu = dict(zip(self.operations.numbers(plan.keep_on_cpu), reasons, strict=True))
        axes = {name: graph.dynamic_axes() for name, graph in graphs.items()}
        vanishing = {name: graph.vanishing for name, graph in graphs.items()}
        return replace(self.options, on_cpu=on_cpu, dynamic_axes=axes, vanishing_axes=vanishing)

    def subject(self, made: Made, name: str) -> Subject:
        """What the check is to judge."""
        return Subject(
            made.lowered.binary,
            name,
            self.target,
            made.plan.precision,
            self.methods[name].captured,
            made.graphs[name],
            made.options.integer_io,
            made.lowered.doubtful.get(name, ()),
        )

    def sparing_unrepresentable(self, plan: Plan) -> Plan:
        """Revise a first plan so that quantization leaves alone what it cannot hold."""
        if not plan.precision.needs_calibration or self.quantizer:
            return plan
        for method in self.methods.values():
            if not method.captured.precision:
                numbers = sorted(
                    unrepresentable(method.rewritten, calibration_inputs(method.rewritten, method.dataset))
                )
                plan = plan.with_remedy("keep_float", self.operations.sources(numbers), "unrepresentable")
        return plan

    def _descriptions(self, plan: Plan) -> dict[str, Tensor]:
        each = (constant_methods(name, method.captured, plan) for name, method in self.methods.items())
        return {name: content for constants in each for name, content in constants.items()}

    def graph(self, plan: Plan, name: str) -> Graph:
        method = self.methods[name]
        if plan.precision.is_quantized and not method.captured.precision:
            return self._quantized(plan, name).graph
        return decompose(method.rewritten, self.operations.numbers(plan.decompose))

    def roundings(self, plan: Plan, name: str) -> Sequence[Rounding]:
        if choice := self._linear_choice(plan):
            return self._linears.roundings(choice)
        return self._quantized(plan, name).roundings or self._quantized(plan, name, surveyed=True).roundings

    def _quantized(self, plan: Plan, name: str, *, surveyed: bool = False) -> Quantized:
        """The latest result is kept, since a plan that the search accepts is then lowered."""
        method, precision, numbers = self.methods[name], plan.precision, self.operations.numbers
        if (latest := self._latest.get(name)) and latest[0] == plan and not surveyed:
            return latest[1]
        self._latest.pop(name, None)
        with self.progress.stage("Quantize"):
            graph = decompose(method.rewritten, numbers(plan.decompose))
            if choice := self._linear_choice(plan):
                self._latest[name] = plan, (result := Quantized(self._linears.quantize(graph, choice)))
                return result
            is_calibrated = precision.needs_calibration or self.quantizer
            result = quantize(
                graph,
                self.target,
                precision,
                self._samples(method) if is_calibrated else [method.rewritten.example],
                self.quantizer,
                # The CPU's kernels compute in float anyway, so rounding there would only cost time and accuracy.
                numbers((*plan.keep_float, *plan.keep_on_cpu)),
                numbers(plan.widen),
                self._survey(name, precision) if (is_calibrated or surveyed) and self.is_tunable(name) else None,
            )
        if not surveyed:
            self._latest[name] = plan, result
        return result

    def _linear_choice(self, plan: Plan) -> Choice | None:
        """Give None where the target's own quantizer does the work."""
        if self.quantizer or not (plan.precision is Precision.INT4 or self.corpus):
            return None
        widened, in_float = map(self.operations.numbers, (plan.widen, (*plan.keep_float, *plan.keep_on_cpu)))
        return Choice(4 if plan.precision is Precision.INT4 else 8, set(widened), set(in_float))

    @cached_property
    def _linears(self) -> LinearQuantizer:
        graphs = {name: method.rewritten for name, method in self.methods.items()}
        if self.corpus:
            return LinearQuantizer(graphs.values(), self.corpus.exercises(graphs, self.progress))
        data = ((x.rewritten, x.dataset) for x in self.methods.values() if x.dataset and not x.dataset.is_random)
        return LinearQuantizer(graphs.values(), [Exercise.on_data(*pair) for pair in data])

    def is_tunable(self, name: str) -> bool:
        """A user's own quantizer is left to its own observers."""
        method = self.methods[name]
        return not (method.dataset is None or method.captured.precision or self.quantizer)

    def _survey(self, name: str, precision: Precision) -> Survey:
        if name not in self._surveys:
            method = self.methods[name]
            is_classifier = bool(method.dataset and method.dataset.reader.classes)
            bits = precision.weight_bits
            run = partial(
                Survey, method.rewritten, self._samples(method), is_classifier=is_classifier, weight_bits=bits
            )
            # Two targets' rewrites often give the same graph.
            self._surveys[name] = reused(lambda: ("survey", name, graph_digest(method.rewritten), bits), run)
        return self._surveys[name]

    def _with_advice(self, error: WorkerError) -> WorkerError:
        if not any(method.captured.precision for method in self.methods.values()):
            return error
        return WorkerError(
            f"{error}\n  If the model was quantized for another back end, export the float model instead."
        )

    def _samples(self, method: Method) -> Iterable[Tensors]:
        return self.progress.count(calibration_inputs(method.rewritten, method.dataset), "sample")

    def _without_faults(self, plan: Plan, archives: Archives, options: LowerOptions, failure: WorkerError) -> Made:
        refs, attempts = self.operations.refs, count(1)

        def attempt(withheld: frozenset[int]) -> bool:
            self.progress.show(f"The compiler failed. Looking for the cause: attempt {next(attempts)}")
            return compiles(archives, self.target, options, withheld)

        with self.progress.stage("Bisect"):
            suspects = {number: ref.operator for number, ref in enumerate(refs) if number not in options.on_cpu}
            faults = [refs[number] for number in sorted(find_faults(suspects, attempt))]
        # With every operation at fault, it is the compiler that is broken, as by a missing licence.
        if self.target.is_accelerator and len(faults) == len(suspects) > 0:
            raise self._with_advice(failure)
        if not faults:
            raise UnlowerableError(str(self._with_advice(failure)))
        made = self.make(plan.keeping_on_cpu(faults, "compiler fault"))
        named = "; ".join(map(str, faults[:3])) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")
        note = (
            f"The compiler fails on {named}. The plan keeps that on the CPU. At first, {str(failure).splitlines()[0]}"
        )
        return replace(made, notes=(note, *made.notes))
