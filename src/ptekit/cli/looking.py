"""`ptekit inspect` and `ptekit profile`, as rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ptekit.inspection import Inspection, MethodSummary, Source
from ptekit.profiling import Profile
from ptekit.report import Cost
from ptekit.report.terminal import Row, listed, size_text


def inspection_rows(file: str, about: Inspection) -> Iterator[Row]:
    yield "File", f"{file}, {size_text(about.size_bytes)}" + ", with state" * about.has_state
    yield from _source_rows(about.source) if about.source else ()
    sizes = [f"{size_text(size):>9} {size / about.size_bytes:4.0%}  {kind}" for kind, size in about.bytes.items()]
    yield from listed("Bytes", sizes, most=len(sizes))
    if about.external_tensors:
        yield "Needs", f"a .ptd file, for {about.external_tensors} of its tensors"
    yield from (row for method in about.methods for row in _method_rows(method))
    yield from listed("Constants", [f"{name}: {value}" for name, value in about.constants.items()], most=12)
    yield "Kernels", ",".join(about.kernels) or "none"


def _source_rows(source: Source) -> Iterator[Row]:
    plan = source.plan
    yield "Model", f"{source.model}, {plan.precision} for {plan.target}" if plan else source.model
    yield "Made with", ", ".join(f"{name} {version}" for name, version in source.made_with.items())
    if plan is None:
        yield "Plan", "in a later format. Upgrade ptekit to read it"
        return
    counts = (
        (name, len(getattr(plan, name))) for name in ("rewrites", "widen", "keep_float", "keep_on_cpu", "decompose")
    )
    yield "Plan", ", ".join(f"{name}: {count}" for name, count in counts if count) + "; --json has all of it"


def _method_rows(method: MethodSummary) -> Iterator[Row]:
    yield "Method", f"{method.name}, with {size_text(method.planned_bytes)} of planned memory"
    yield from listed("  Inputs", list(map(str, method.inputs)), most=8)
    yield from listed("  Outputs", list(map(str, method.outputs)), most=8)
    yield from listed("  Runs on", [f"{x.partitions} x {x.id}" for x in method.delegates])
    yield from listed("  Calls", [f"{count} x {name}" for name, count in method.kernel_calls.items()], most=8)


def profile_rows(result: Profile, top: int) -> Iterator[Row]:
    def table(label: str, costs: Sequence[Cost]) -> Iterator[Row]:
        lines = [f"{x.ms:9.3f} ms {x.ms / (result.total_ms or 1):4.0%} {x.calls:5} x  {x.name}" for x in costs]
        return listed(label, lines, most=top)

    yield "Method", f"{result.method}: {result.total_ms:.3f} ms on {result.measured_on} (median of {result.runs} runs)"
    yield from (*table("Runs on", result.by_delegate), *table("Operators", result.by_operator))
    yield from table("Modules", result.by_module)
    counted = [f"{count:12.0f}  {name}" for name, count in result.counters.items()]
    yield from listed(
        "Counters", ["in the delegate's own units, which are not times", *counted] if counted else [], top
    )
    yield from (("Note", note) for note in result.notes)
