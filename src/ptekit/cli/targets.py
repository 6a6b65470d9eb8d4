"""`ptekit targets`."""

from __future__ import annotations

import textwrap
from typing import Any

from ptekit.report.terminal import Row
from ptekit.targets import target_kinds


def describe_targets() -> tuple[dict[str, Any], list[Row]]:
    entries, rows = [], []
    for name, kind in target_kinds().items():
        target = kind()
        missing, chips = target.missing_tools(), {chip: list(kind(chip).precisions()) for chip in kind.chips()}
        entries.append(
            {
                "name": name,
                "summary": kind.summary,
                "precisions": list(target.precisions()),
                "chips": chips,
                "dynamic_shapes": kind.has_dynamic_shapes,
                "evidence": target.evidence(),
                "installed": missing is None,
                "fix": missing,
            }
        )
        listed = (
            chip if own == list(target.precisions()) else f"{chip}({'/'.join(own)} only)" for chip, own in chips.items()
        )
        lines = [
            f"precisions: {', '.join(target.precisions())}; {'dynamic' if kind.has_dynamic_shapes else 'fixed'} shapes",
            *(
                textwrap.wrap(f"chips, as {name}:CHIP: {', '.join(listed)}", 80, subsequent_indent="  ")
                if chips
                else []
            ),
            f"not installed: {missing}" if missing else f"installed; evidence: {target.evidence()}",
        ]
        rows += [(name, kind.summary), *(("", line) for line in lines)]
    return {"targets": entries}, rows
