"""Whether a cached program's check still speaks of the model."""

from __future__ import annotations

from collections.abc import Mapping

from ptekit.capture import Captured
from ptekit.capture.flat import FlatModule
from ptekit.isolation import running
from ptekit.program import GOLDEN_SUFFIX, Program
from ptekit.verify.compare import are_close
from ptekit.verify.golden import read_golden

_MOST_REPEATED, _SAME_DB = 5, 90


def eager_still_gives(program: Program, methods: Mapping[str, Captured]) -> bool:
    """Tell whether the model does as it did in the golden cases. Its Python may change in ways that no graph shows."""
    if GOLDEN_SUFFIX not in program.companions:
        return True
    if any(own.model.language for own in methods.values()):  # Its code is that of transformers, which the key covers.
        return True
    if len(methods) > 1 and any(own.graph.state or own.lost_state for own in methods.values()):
        return False  # Its cases depend on one another.
    golden = read_golden(program.companions[GOLDEN_SUFFIX], program.buffer, "the cache")
    for method, (_, cases) in golden.items():
        with running(FlatModule(methods[method].model), copy_weights=True) as eager:
            try:
                if not all(are_close(x.expected, eager(x.inputs), _SAME_DB) for x in cases[:_MOST_REPEATED]):
                    return False
            except Exception:
                return False
    return True
