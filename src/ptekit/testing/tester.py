"""ExecuTorch's staged Tester, on ptekit's own stages and for any target."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from executorch import exir
from executorch.backends.test.harness import Tester as Harness
from executorch.backends.test.harness import stages as harness
from executorch.backends.test.harness.error_statistics import ErrorStatistics
from executorch.backends.test.harness.stages import Stage, StageType
from torch import nn
from torch.export import ExportedProgram

from ptekit.binary import FORWARD
from ptekit.capture import Captured, capture
from ptekit.capture.flat import FlatModule
from ptekit.errors import PtekitError
from ptekit.graph import Graph
from ptekit.isolation import borrowed, running, undisturbed_process
from ptekit.lowering import edge as edge_steps
from ptekit.models.exported import from_program
from ptekit.models.model import Model
from ptekit.plan import Plan
from ptekit.planning import plan_for
from ptekit.precision import Precision
from ptekit.quantize import convert, observe_weights, prepare
from ptekit.quantize.simulation import simulator
from ptekit.rewrites import rewrite
from ptekit.rewrites.half import narrowing_in
from ptekit.targets import DEFAULT_TARGET, choose_precision, find_target, require_sdk, require_tools
from ptekit.targets.base import Target
from ptekit.targets.flow import Lowering, LowerOptions
from ptekit.tensors import Tensors, fresh_copies, tensors_in, with_tensors
from ptekit.testing.artifacts import call, run_stage
from ptekit.testing.comparing import Mismatch, Tolerances, output_names, require_agreement, require_sqnr
from ptekit.testing.stages import StageError, Step, require_next
from ptekit.upstream.exir import unverified, weights_file
from ptekit.upstream.harness import edge_config_of, partitioners_of
from ptekit.verify.compare import Trial, mismatch
from ptekit.verify.probes import random_inputs
from ptekit.verify.rounding import with_rounding_loss

_CALIBRATION_INPUTS = 16


class Tester(Harness):  # type: ignore[misc]
    """A stage given no argument is the pipeline's. The harness's stage objects run as they do there."""

    __test__ = False  # Not a class of tests, whatever pytest makes of its name.

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        dynamic_shapes: Any = None,
        *,
        target: str | Target = DEFAULT_TARGET,
        precision: str | Precision | None = None,
    ) -> None:
        self._model = Model(model, example_inputs, dynamic_shapes=dynamic_shapes)
        # The harness would leave the module that it is given in eval mode.
        super().__init__(nn.Identity(), self._model.args, dynamic_shapes=dynamic_shapes)
        self.original_module, self.target = model, find_target(target)
        self.precision = None if precision is None else choose_precision(self.target, precision)
        self._done: list[StageType] = []
        self._flat_from: int | None = None
        """How many stages came before the first whose program takes and gives flat tensors."""
        self._graph: Graph | None = None
        self._lowering: Lowering | None = None
        self._lowered_from: int | None = None
        self._is_calibrated_broadly = False
        self._rng = np.random.default_rng(0)

    def quantize(self, quantize_stage: Any = None) -> Self:
        """With no samples, the ranges come from the example and from made-up inputs like it."""
        stage = quantize_stage or harness.Quantize()
        if type(stage) is harness.Quantize and stage.quantizer is None:
            return self._advance(Step(StageType.QUANTIZE, partial(self._quantize, stage)))
        return self._advance(stage, inputs=self.example_inputs)

    def export(self, export_stage: Any = None) -> Self:
        inputs = self._graph.example if self._graph else self.example_inputs
        return self._advance(export_stage or Step(StageType.EXPORT, self._export), inputs=inputs)

    def to_edge(self, to_edge_stage: Any = None, generate_etrecord: bool = False) -> Self:
        if to_edge_stage is not None and not generate_etrecord:
            return self._advance(to_edge_stage)
        config = to_edge_stage.edge_compile_conf if to_edge_stage else unverified()
        work = partial(exir.to_edge, compile_config=config, generate_etrecord=generate_etrecord)
        return self._advance(Step(StageType.TO_EDGE, work))

    def run_passes(self, run_passes_stage: Any = None) -> Self:
        return self._advance(run_passes_stage or harness.RunPasses(exir.pass_manager.PassManager))

    def partition(self, partition_stage: Any = None) -> Self:
        self._start()
        return self._advance(partition_stage or Step(StageType.PARTITION, self._partition))

    def to_edge_transform_and_lower(
        self, to_edge_and_transform_stage: Any = None, generate_etrecord: bool = False
    ) -> Self:
        stage = to_edge_and_transform_stage
        self._start()
        if stage is not None and (type(stage) is not harness.ToEdgeTransformAndLower or partitioners_of(stage)):
            if isinstance(stage, harness.ToEdgeTransformAndLower):
                stage.partitioners = partitioners_of(stage)
            return self._advance(stage, generate_etrecord=generate_etrecord)
        work = partial(self._lower, edge_config_of(stage), generate_etrecord)
        return self._advance(Step(StageType.TO_EDGE_TRANSFORM_AND_LOWER, work))

    def to_executorch(self, to_executorch_stage: Any = None) -> Self:
        require_next(StageType.TO_EXECUTORCH, self._done)
        if self._lowering:
            require_sdk(self.target)
        work = partial(edge_steps.to_executorch, inline_delegates=self.target.inlines_delegates)
        return self._advance(to_executorch_stage or Step(StageType.TO_EXECUTORCH, work))

    def serialize(self, serialize_stage: Any = None) -> Self:
        return self._advance(serialize_stage or harness.Serialize())

    def get_artifact(self, stage: StageType | None = None) -> Any:
        return self._stage(stage).artifact

    def generate_random_inputs(self) -> Iterator[tuple[Any, ...]]:
        """Make up inputs that the model takes: integers stay within the example's range, and sizes within bounds."""
        while True:
            with running(FlatModule(self._model), copy_weights=True) as eager:
                made_up = random_inputs(self._captured, eager, self._rng)
            like = zip(made_up, tensors_in(self.example_inputs), strict=True)
            yield with_tensors(self.example_inputs, (_laid_out_like(*pair) for pair in like))

    def run_method_and_compare_outputs(
        self,
        stage: StageType | None = None,
        inputs: Any = None,
        num_runs: int = 1,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float | None = None,
        statistics_callback: Callable[[ErrorStatistics], None] | None = None,
        *,
        min_sqnr: float | None = None,
    ) -> Self:
        """Compare with the exported program within the tolerances and, if that is quantized, with the float model."""
        kind, tolerances = self._stage(stage).stage_type(), Tolerances(atol, rtol, qtol)
        reference = StageType.EXPORT if StageType.EXPORT in self._done else kind
        with self._isolated():
            cases = [next(self.generate_random_inputs()) for _ in range(num_runs)] if inputs is None else [inputs]
            trials = [self._trial(kind, reference, args) for args in cases]
            for trial in trials if statistics_callback else ():
                for actual, expected in zip(trial.actual, trial.expected, strict=True):
                    statistics_callback(ErrorStatistics.from_tensors(actual, expected))  # type: ignore[misc]
            floats = [replace(trial, expected=self._run(None, args)) for trial, args in zip(trials, cases, strict=True)]
            if reference is StageType.EXPORT:
                precision = self.precision or self.target.most_exact
                if precision.is_narrow_float and not tolerances.are_given:
                    trials = with_rounding_loss(trials, self._captured.graph)
                require_agreement(trials, floats, self.get_artifact(reference), tolerances, self.target, precision)
            if StageType.QUANTIZE in self._done or min_sqnr is not None:
                # Made-up inputs may lie outside ranges that came from the tester's own few samples.
                judged = floats if inputs is not None or self._is_calibrated_broadly else []
                judged += [self._trial(kind, None, self.example_inputs)] if inputs is None else []
                require_sqnr(judged, min_sqnr)
        return self

    @cached_property
    def _captured(self) -> Captured:
        return capture(self._model)

    def _stage(self, kind: StageType | None) -> Stage:
        if self.stages.get(kind or self.cur) is None:
            raise StageError(
                f"{kind.name.lower()}() has not run." if kind else "no stage has run. Call export() first."
            )
        return self.stages[kind or self.cur]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with undisturbed_process(verbose=True), self.target.in_process(), borrowed(self.original_module):
            yield

    def _advance(self, stage: Stage, **arguments: Any) -> Self:
        kind = stage.stage_type()
        require_next(kind, self._done)
        with self._isolated():
            # The harness's quantizing stages edit the module, or put it in train mode.
            is_edited = kind is StageType.QUANTIZE and not isinstance(stage, Step)
            first = copy.deepcopy(self.original_module) if is_edited else self.original_module
            stage.run(self.get_artifact() if self._done else first, **{"inputs": None, **arguments})
        self.stages[kind], self.cur = stage, kind
        self._done.append(kind)
        return self

    def _start(self) -> None:
        require_tools(self.target)
        with undisturbed_process(verbose=True):
            self.target.start()

    def _quantize(self, stage: Any, _: nn.Module) -> nn.Module:
        precision = self.precision or choose_precision(self.target, Precision.INT8)
        if not precision.is_quantized:
            raise PtekitError(f"quantize() means nothing in {precision}. Give the Tester a quantized precision.")
        samples = stage.calibration_samples
        if stage.calibrate and samples is None:
            made_up = self.generate_random_inputs()
            samples = [self.example_inputs, *(next(made_up) for _ in range(_CALIBRATION_INPUTS))]
            self._is_calibrated_broadly = True
        graph = rewrite(self._captured.graph, self.target.rewrites(precision))
        quantizer = self.target.quantizer(precision, training=bool(stage.is_qat))
        observed = prepare(graph, quantizer, training=bool(stage.is_qat))
        observe_weights(observed)
        for sample in samples if stage.calibrate else ():
            observed(*fresh_copies(tensors_in(sample)))
        self._graph, self._flat_from = convert(graph, observed, self.target, precision), 0
        return self._graph.module

    def _export(self, module: nn.Module) -> ExportedProgram:
        if self._graph:
            return self._graph.export()
        return torch.export.export(module, self.example_inputs, dynamic_shapes=self.dynamic_shapes)

    def _lower(self, edge_config: Any, etrecord: bool, program: ExportedProgram) -> Any:
        captured = capture(from_program(program if program.example_inputs else self._with_example(program)))
        plan = self._plan(captured)
        graph = rewrite(captured.graph, plan.rewrites)
        axes = {FORWARD: graph.dynamic_axes()}
        options = LowerOptions(plan.precision, edge_config=edge_config, etrecord=etrecord, dynamic_axes=axes)
        self._lowering = self._or_simulated(
            self.target.lower({FORWARD: graph.export()}, options),
            partial(simulator, graph, plan.precision, self.target),
        )
        self._lowered_from = len(self._done)
        self._flat_from = len(self._done) if self._flat_from is None else self._flat_from
        return self._lowering.edge

    def _partition(self, edge: Any) -> Any:
        exported = self.get_artifact(StageType.EXPORT)
        plan = self._plan(capture(from_program(exported)))
        if narrowing_in(plan.rewrites):
            raise StageError(
                f"{plan.precision} on {self.target} is a rewrite. Call to_edge_transform_and_lower() after export()."
            )
        plain = edge.exported_program().module(check_guards=False)  # Now, since the passes may edit the graph.
        with self.target.flow(copy.deepcopy(exported), LowerOptions(plan.precision)) as flow:
            self._lowering = self._or_simulated(edge_steps.partition(flow, edge), lambda: plain)
        self._lowered_from = len(self._done)
        return self._lowering.edge

    def _or_simulated(self, lowering: Lowering, make_simulation: Callable[[], nn.Module]) -> Lowering:
        if not self.target.evidence().is_of_the_graph:
            return lowering
        return replace(lowering, stand_in=partial(call, make_simulation()))

    def _with_example(self, program: ExportedProgram) -> ExportedProgram:
        program.example_inputs = self.get_artifact(StageType.EXPORT).example_inputs
        return program

    def _plan(self, captured: Captured) -> Plan:
        plan = plan_for({FORWARD: captured}, self.target, None if captured.precision else self.precision, None)
        if plan.precision.is_quantized and not captured.precision:
            raise StageError(f"{plan.precision} needs a quantized program. Call quantize() before export().")
        if not self.target.partitions_without_sdk:
            require_sdk(self.target)
        return plan

    def _trial(self, kind: StageType, reference: StageType | None, args: Any) -> Trial:
        name = "the example" if args is self.example_inputs else "the test inputs"
        expected, actual = self._run(reference, args), self._run(kind, args)
        # A program that was not captured by us also returns the inputs that it writes into, first.
        actual = actual[max(len(actual) - len(expected), 0) :]
        if fault := mismatch(name, expected, actual, output_names(expected)):
            raise Mismatch(fault)
        return Trial(name, tensors_in(args), expected, actual)

    def _run(self, kind: StageType | None, args: Any) -> Tensors:
        """Run a stage's artifact from its initial state, or with None the float model."""
        args = args if isinstance(args, tuple | list) else (args,)
        args = with_tensors(args, (x.detach().clone() for x in tensors_in(args)))
        if kind is None:
            return call(self.original_module, args)
        position = len(self._done) - 1 - self._done[::-1].index(kind)
        is_flat = self._flat_from is not None and position >= self._flat_from
        args = fresh_copies(tensors_in(args)) if is_flat else args
        lowering = self._lowering if self._lowered_from is not None and position >= self._lowered_from else None
        emitted = self.stages.get(StageType.TO_EXECUTORCH) if lowering else None
        ptd = weights_file(emitted.artifact) if emitted else None
        return run_stage(self._stage(kind), args, self.target, lowering, ptd, is_flat=is_flat)


def _laid_out_like(x: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    order = example.dim_order()
    return x.permute(order).contiguous().permute(*np.argsort(order).tolist()) if x.ndim > 1 else x
