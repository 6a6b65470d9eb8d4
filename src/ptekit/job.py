"""From captured graphs to a checked program: rewrite, quantize, lower, check and report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ptekit.binary import FORWARD, WEIGHTS_SUFFIX
from ptekit.capture import Captured
from ptekit.checking import Checker
from ptekit.choosing import candidates, first_that_passes
from ptekit.data import Dataset
from ptekit.detail import detail_of
from ptekit.language.spec import TOKENIZER_SUFFIX
from ptekit.making import Made, Maker, Method
from ptekit.models import language_of
from ptekit.plan import Plan
from ptekit.planning import plan_for, require_meaningful
from ptekit.precision import Precision
from ptekit.preflight import require_data
from ptekit.program import GOLDEN_SUFFIX, Program
from ptekit.progress import Progress
from ptekit.repair import make_right
from ptekit.repair.accuracy import make_accurate
from ptekit.repair.prices import search_steps
from ptekit.report import Report
from ptekit.report.notes import export_notes
from ptekit.reuse import reused
from ptekit.rewrites import rewrite
from ptekit.selection import Operations
from ptekit.targets.base import Target
from ptekit.targets.flow import LowerOptions
from ptekit.verify.gates import Criteria, require_pass
from ptekit.verify.recording import pack_golden
from ptekit.verify.verdict import Verdict

if TYPE_CHECKING:
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from torchao.quantization.pt2e.quantizer import Quantizer


@dataclass(frozen=True)
class Job:
    """The options that bear on the result. The cache's key holds this, so a new one belongs here."""

    target: Target
    precision: Precision | None
    is_auto: bool
    replayed: Plan | None
    criteria: Criteria
    compile_specs: Sequence[CompileSpec] | Mapping[str, str | bytes]
    keep_on_cpu: Sequence[str]
    quantized_io: bool
    etrecord: bool
    inline_delegates: bool
    dump_delegates: bool
    dry_run: bool
    check: bool
    bare: bool
    detail: bool

    def run(
        self,
        captured: Mapping[str, Captured],
        datasets: Mapping[str, Dataset],
        quantizer: Quantizer | None,
        progress: Progress,
    ) -> Program:
        is_choice = self.is_auto and not self.replayed and not any(method.precision for method in captured.values())
        has_data = len(datasets) == len(captured) and not any(own.is_random for own in datasets.values())
        precisions = candidates(self.target, captured, has_data=has_data) if is_choice else [self.precision]
        made, verdict = first_that_passes(precisions, partial(self._attempt, captured, datasets, quantizer, progress))
        report = self._report(captured, made, verdict)
        binary, companions = made.lowered.binary, dict(made.lowered.companions)
        language = language_of(own.model for own in captured.values())
        if language and language.spec.tokenizer:
            companions[TOKENIZER_SUFFIX] = language.spec.tokenizer.encode()
        if self.dry_run:
            return Program(None, report, companions)
        if self.check:
            require_pass(verdict.report, f"{report.model} failed its check on {self.target}. No file was written.")
            companions[GOLDEN_SUFFIX] = pack_golden(verdict.seen, self.criteria)
        return Program(
            binary.pte, report, companions if binary.ptd is None else {WEIGHTS_SUFFIX: binary.ptd, **companions}
        )

    def first_plan(
        self, captured: Mapping[str, Captured], quantizer: Quantizer | None, precision: Precision | None
    ) -> Plan:
        plan = plan_for(captured, self.target, precision, self.replayed)
        require_meaningful(plan, captured, has_quantizer=bool(quantizer), quantized_io=self.quantized_io)
        return plan

    def _attempt(
        self,
        captured: Mapping[str, Captured],
        datasets: Mapping[str, Dataset],
        quantizer: Quantizer | None,
        progress: Progress,
        precision: Precision | None,
    ) -> tuple[Made, Verdict]:
        plan = self.first_plan(captured, quantizer, precision)
        for name, method in captured.items():
            require_data(self.target, plan.precision, has_data=name in datasets or bool(method.precision))
        with progress.stage("Rewrite"):
            equalizes = plan.precision in (Precision.INT8, Precision.A8W4) and not quantizer
            prepare = partial(_rewritten, captured, datasets, plan.rewrites, equalizes)
            methods = reused(("rewrite", id(captured), plan.rewrites, equalizes), prepare)
            operations = Operations({name: method.rewritten for name, method in methods.items()})
            requested = operations.matching(self.keep_on_cpu, (x.graph for x in captured.values()))
            plan = plan.keeping_on_cpu(requested, "requested")
        options = LowerOptions(
            plan.precision,
            compile_specs=self.compile_specs,
            etrecord=self.etrecord and not self.dry_run,
            inline_delegates=self.inline_delegates,
            dump_delegates=self.dump_delegates,
        )
        maker = Maker(methods, operations, self.target, options, quantizer, self.quantized_io, self.bare, progress)
        checker = Checker(maker, self.criteria, self.check)
        if self.replayed:
            made, verdict = make_right(maker, plan, checker)
        else:
            made, verdict = make_accurate(maker, maker.sparing_unrepresentable(plan), checker)
        if self.detail and (self.dry_run or not verdict.report.failures):
            with progress.stage("Detail"):
                made = replace(made, detail=detail_of(maker, made))
        return replace(made, search=tuple(search_steps(maker, made.plan))), verdict

    def _report(self, captured: Mapping[str, Captured], made: Made, verdict: Verdict) -> Report:
        binary = made.lowered.binary
        return Report(
            model=next(iter(captured.values())).model.name,
            target=str(self.target),
            precision=made.plan.precision,
            dry_run=self.dry_run,
            size_bytes=None if self.dry_run and self.target.missing_sdk() else len(binary.pte),
            weights_bytes=None if binary.ptd is None else len(binary.ptd),
            planned_bytes=made.lowered.planned_bytes,
            estimate=made.lowered.estimate,
            inputs=tuple(
                str(spec) if list(captured) == [FORWARD] else f"{name}({spec})"
                for name, x in captured.items()
                for spec in x.signature.inputs
            ),
            quantized_io=made.options.integer_io if self.quantized_io else None,
            delegation=made.lowered.delegation,
            check=verdict.report,
            plan=made.plan,
            notes=tuple(dict.fromkeys(export_notes(captured.values(), self.target, made))),
            seconds={},
            search=made.search,
            detail=made.detail,
        )


def _rewritten(
    captured: Mapping[str, Captured], datasets: Mapping[str, Dataset], rewrites: Sequence[str], equalizes: bool
) -> dict[str, Method]:
    methods = {name: Method(x, rewrite(x.graph, rewrites), datasets.get(name)) for name, x in captured.items()}
    return {name: method.equalized() if equalizes else method for name, method in methods.items()}
