"""Reports as a short summary."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from ptekit.evidence import Evidence
from ptekit.report import Accuracy, CheckReport, Delegation, Report

Row = tuple[str, str]

_MEANINGS = {
    Evidence.RAN: "this file, on this host",
    Evidence.EMULATED: "this file, on the vendor's emulator",
    Evidence.INTERMEDIATE_CHECKED: "what goes into the vendor's compiler",
    Evidence.SIMULATED: "the graph in PyTorch, not the file",
    Evidence.NOT_RUN: "nothing shows that this file is right",
}


def printable(text: str, keep: str = "") -> str:
    """Show control characters in a name or label, rather than let the terminal obey them."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda x: x[0] if x[0] in keep else repr(x[0])[1:-1], text)


def as_text(rows: Iterable[Row]) -> str:
    return "\n".join(printable(f"{label:<11}{text}") for label, text in rows)


def size_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def report_rows(report: Report, file: str | None = None, companions: Sequence[str] = ()) -> Iterator[Row]:
    if report.dry_run:
        unsettled = "only the graph was checked" if report.check.inputs_run else "nothing was checked"
        outcomes = {True: "the check passed", False: "the check FAILED", None: unsettled}
        yield "Dry run", f"no .pte was written; {outcomes[report.check.passed]}"
    if report.size_bytes is not None:
        size = size_text(report.size_bytes)
        size += (
            "" if report.weights_bytes is None else f", and {size_text(report.weights_bytes)} of weights in the .ptd"
        )
        yield ("File", f"{file}, {size}") if file else ("Size", size)
    yield from listed("Also", list(companions))
    yield "Model", f"{report.model}, {report.precision} for {report.target}"
    yield from listed("Inputs", list(report.inputs))
    if scales := report.quantized_io:
        sides = (("input", scales.inputs), ("output", scales.outputs))
        yield from listed("Integers", [f"{side} {i}: {x}" for side, own in sides for i, x in own.items()])
    yield from _delegation_rows(report.delegation)
    if report.planned_bytes is not None:
        yield "Memory", f"{size_text(report.planned_bytes)} planned, beside the weights and what delegates allocate"
    if own := report.estimate:
        figures = f"{own.cycles:,} cycles, {own.ms:g} ms and {size_text(own.sram_bytes)} of SRAM"
        yield "Estimate", f"{figures} for what is delegated, by {own.by} ({own.assuming})"
    yield from check_rows(report.check)
    yield from (("Note", note) for note in report.notes)
    if report.cached:
        yield "Note", "The program and its check are those of an identical, earlier export. --no-cache repeats them."


def check_rows(check: CheckReport) -> Iterator[Row]:
    parts = {f"{name}: ": own for name, own in check.methods.items()} or {"": check}
    for method, own in parts.items():
        yield from (("Accuracy", method + _accuracy_text(accuracy)) for accuracy in own.accuracy)
        worst_first = sorted(own.outputs, key=lambda output: output.sqnr_db)
        yield from listed("Error", [f"{method}{x.name}: {_error_text(x.sqnr_db)}" for x in worst_first])
    meaning = _MEANINGS[Evidence.SIMULATED if check.evidence.is_of_the_graph and check.inputs_run else check.evidence]
    meaning = "this file, wherever you ran it" if check.ran_elsewhere else meaning
    count = f", {check.inputs_run} inputs" if check.inputs_run else ""
    yield "Evidence", f"{check.evidence} ({meaning}{count})"
    for method, own in parts.items():
        if own.latency:
            yield "Latency", f"{method}{own.latency.median_ms:.2f} ms on this host, {own.latency.threads} threads"
    if check.evidence is Evidence.EMULATED:
        yield "Latency", "not measured: an emulator's time says nothing about the device"
    yield from (("Failed", failure.replace("\n  ", " ")) for failure in check.failures)
    yield from (("Note", note) for note in check.notes)


def _delegation_rows(delegation: Delegation | None) -> Iterator[Row]:
    if delegation is None:
        yield "Delegated", "not known: the vendor's partitioner needs its SDK"
        return
    if not delegation.partitions:
        yield "Delegated", f"none of {delegation.total} operations: all run on ExecuTorch's own CPU kernels"
        return
    partitions = f"{delegation.partitions} partition{'s' if delegation.partitions > 1 else ''}"
    yield "Delegated", f"{delegation.share:.0%} of {delegation.total} operations, in {partitions}"
    on_cpu = [f"{op.count} x {op.operator}: {op.reason[:80]}" for op in delegation.on_cpu]
    yield from listed("On the CPU", on_cpu, most=len(on_cpu))


def listed(label: str, lines: list[str], most: int = 4) -> Iterator[Row]:
    if len(lines) > most + 1:
        lines = [*lines[:most], f"and {len(lines) - most} more; --json lists them all"]
    yield from ((label if index == 0 else "", line) for index, line in enumerate(lines))


def _error_text(sqnr_db: float) -> str:
    return "the same as eager" if sqnr_db == math.inf else f"{sqnr_db:.1f} dB SQNR against eager"


def _accuracy_text(accuracy: Accuracy) -> str:
    low, high = accuracy.drop_interval
    if accuracy.scale == "relative":
        return (
            f"{accuracy.metric} {accuracy.before:.2f} -> {accuracy.after:.2f} on {accuracy.samples} tokens, "
            f"{accuracy.evidence} (rise {low:.1f}% to {high:.1f}%, budget {accuracy.max_drop:g}%)"
        )
    return (
        f"{accuracy.metric} {accuracy.before:.1f} -> {accuracy.after:.1f} on {accuracy.samples} samples, "
        f"{accuracy.evidence} (loss {low:.1f} to {high:.1f}, budget {accuracy.max_drop:g})"
    ) + (f"; {own.before:.1f} -> {own.after:.1f} on the {own.samples} not tuned on" if (own := accuracy.unseen) else "")
