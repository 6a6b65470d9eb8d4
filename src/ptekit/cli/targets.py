"""`ptekit targets`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

from ptekit.report.terminal import Row
from ptekit.targets import target_kinds
from ptekit.targets.base import Target


def describe_targets() -> tuple[dict[str, Any], list[Row]]:
    entries, rows = [_entry(kind()) for kind in target_kinds().values()], []
    for entry in entries:
        lines = [part for line in _lines(entry) for part in textwrap.wrap(line, 100, subsequent_indent="  ")]
        rows += [(entry["name"], entry["summary"]), *(("", line) for line in lines)]
    return {"targets": entries}, rows


def _entry(target: Target) -> dict[str, Any]:
    tools, sdk = target.missing_tools(), target.missing_sdk()
    return {
        "name": target.name,
        "summary": target.summary,
        "precisions": list(target.precisions()),
        "chips": {chip: list(type(target)(chip).precisions()) for chip in target.chips()},
        "dynamic_shapes": target.has_dynamic_shapes,
        "evidence": target.evidence(),
        "tested": target.tested or None,
        "installed": not tools and not sdk,
        "dry_run": not tools,
        "fix": " ".join(filter(None, (sdk, tools))) or None,
    }


def _lines(entry: dict[str, Any]) -> Iterator[str]:
    yield f"precisions: {', '.join(entry['precisions'])}; {'dynamic' if entry['dynamic_shapes'] else 'fixed'} shapes"
    by_lack: dict[str, list[str]] = {}
    for chip, own in entry["chips"].items():
        by_lack.setdefault(", ".join(p for p in entry["precisions"] if p not in own), []).append(chip)
    for lack, chips in sorted(by_lack.items()):
        kind = f"chips without {lack}" if lack else f"chips, as {entry['name']}:CHIP"
        yield f"{kind}: {', '.join(chips)}"
    if entry["tested"]:
        yield f"tested: {entry['tested']}"
    state = "installed" if entry["installed"] else "only --dry-run works here" if entry["dry_run"] else "not installed"
    yield f"{state}; evidence: {entry['evidence']}"
    if entry["fix"]:
        yield entry["fix"]
