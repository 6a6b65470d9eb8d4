"""The typed result of an export or a check."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from typing import Any, Literal

from pydantic import Field, model_validator

from ptekit.estimate import Estimate
from ptekit.evidence import Evidence
from ptekit.integer_io import IntegerIo
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.schema import Schema


class CpuOperator(Schema):
    operator: str
    count: int
    first_in: str
    """The module path of its first use."""
    reason: str


class Delegation(Schema):
    partitions: int
    delegated: int
    on_cpu: tuple[CpuOperator, ...]
    cpu_work: float | None = None
    """The part of the arithmetic that is left on the CPU, estimated from shapes."""

    @property
    def total(self) -> int:
        return self.delegated + sum(operator.count for operator in self.on_cpu)

    @property
    def share(self) -> float:
        """The part of all operations, by count, that delegates run."""
        return self.delegated / max(self.total, 1)


class OutputError(Schema):
    name: str
    sqnr_db: float
    """Against the eager float model, over all the inputs compared."""
    simulation_db: float | None = None
    """Against the simulated quantized graph."""


class Accuracy(Schema):
    """A task metric, and what the file loses of it."""

    metric: str
    scale: Literal["points", "errors", "relative"] = "points"
    """Points from 0 to 100, where more is better or where less is; or a perplexity, whose loss is in percent."""
    labelled: bool
    """False if the float model's own probabilities stood in for labels."""
    evidence: Evidence
    samples: int
    before: float
    after: float
    drop_interval: tuple[float, float]
    """The 90% confidence interval of the loss."""
    max_drop: float
    unseen: Accuracy | None = None
    """The same on the samples that neither calibration nor the search saw, if there are 30 or more."""

    @property
    def drop(self) -> float:
        if self.scale == "relative":
            return 100 * (self.after / self.before - 1)
        return self.before - self.after if self.scale == "points" else self.after - self.before

    def loss_text(self) -> str:
        if self.scale == "relative":
            return f"raises {self.metric} by {self.drop:.1f}% on {self.samples} tokens (budget: {self.max_drop:g}%)"
        return (
            f"loses {self.drop:.1f} points of {self.metric} on your {self.samples} samples (budget: {self.max_drop:g})"
        )


class Latency(Schema):
    median_ms: float
    threads: int


class CheckReport(Schema):
    evidence: Evidence
    ran_elsewhere: bool = False
    """Whether the outputs were brought from another machine."""
    inputs_run: int = 0
    outputs: tuple[OutputError, ...] = ()
    accuracy: tuple[Accuracy, ...] = ()
    """Empty if no task metric was measured. On an emulator, a second entry covers all the data in simulation."""
    latency: Latency | None = None
    """On this host and the example input. An emulator's time says nothing about a device, and is left out."""
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()
    passed: bool | None = None
    """Whether every gate was met, the budget included. None if none failed, but the file is still to be run."""
    methods: dict[str, CheckReport] = Field(default_factory=dict)
    """Each method's own outputs, accuracy and latency, if there are several."""

    @classmethod
    def joined(cls, methods: Mapping[str, CheckReport]) -> CheckReport:
        first, *others = methods.values()
        if not others:
            return first
        return cls(
            evidence=first.evidence,
            inputs_run=sum(own.inputs_run for own in methods.values()),
            notes=tuple(dict.fromkeys(note for own in methods.values() for note in own.notes)),
            failures=tuple(f"{name}: {failure}" for name, own in methods.items() for failure in own.failures),
            methods=dict(methods),
        )

    @model_validator(mode="before")
    @classmethod
    def _with_verdict(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or (fields.get("evidence") == Evidence.NOT_RUN and not fields.get("failures")):
            return fields
        return fields | {"passed": not fields.get("failures")}

    def __str__(self) -> str:
        from ptekit.report.terminal import as_text, check_rows

        return as_text(check_rows(self))


class Cost(Schema):
    name: str
    ms: float
    calls: int


class Layer(Schema):
    """One operation of the rewritten graph."""

    method: str
    module: str
    operator: str
    shape: str
    place: str
    """`delegate`, `cpu`, `merged` if lowering left nothing of it, or `unknown` without the vendor's partitioner."""
    partition: int | None
    widened_to: str | None
    sqnr_db: float | None
    ms: float | None


class Detail(Schema):
    layers: tuple[Layer, ...]
    by_operator: tuple[Cost, ...]


class SearchStep(Schema):
    widened: int
    in_float: int
    loss: float
    """In simulation, as a multiple of what the search aims at."""
    time: float
    """Estimated, as a multiple of that of a plan which widens nothing."""
    is_chosen: bool = False


class Report(Schema):
    version: Literal[1] = 1
    model: str
    target: str
    precision: Precision
    dry_run: bool = False
    size_bytes: int | None
    """None after a dry run without the vendor's compiler."""
    weights_bytes: int | None = None
    """The size of the .ptd, if the weights have a file of their own."""
    planned_bytes: int | None = None
    """The memory for activations and state that the runtime sets aside. Delegates have their own beside it."""
    estimate: Estimate | None = None
    inputs: tuple[str, ...]
    quantized_io: IntegerIo | None = None
    delegation: Delegation | None
    """None after a dry run without the vendor's partitioner."""
    check: CheckReport
    plan: Plan
    notes: tuple[str, ...]
    cached: bool = False
    """Whether an earlier export made and checked this program, from the same model, data and options."""
    seconds: dict[str, float]
    """The time that each stage took."""
    search: tuple[SearchStep, ...] = ()
    """Each plan that the search for accuracy measured."""
    detail: Detail | None = None

    @property
    def evidence(self) -> Evidence:
        return self.check.evidence

    def __str__(self) -> str:
        from ptekit.report.terminal import as_text, report_rows

        return as_text(report_rows(self))

    def to_html(self) -> str:
        from ptekit.report.html import page

        return page(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the notebook and the page keep their styles and scripts apart."""
        style = "width: 100%; height: 820px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
