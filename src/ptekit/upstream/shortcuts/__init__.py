"""Lower to the same program as ExecuTorch does, with a fraction of the work. Only the worker imports this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch.export import ExportedProgram

from ptekit.lowering.listing import Listing
from ptekit.upstream.shortcuts.bookkeeping import less_bookkeeping
from ptekit.upstream.shortcuts.decomposing import decomposing_by_node
from ptekit.upstream.shortcuts.fakes import FakeCalls
from ptekit.upstream.shortcuts.lifting import lift
from ptekit.upstream.shortcuts.replaying import quick_replays


@contextmanager
def lifted(listings: Mapping[str, Listing]) -> Iterator[dict[str, ExportedProgram]]:
    """Give each method's program, to be lowered within."""
    calls = FakeCalls()
    with less_bookkeeping(), quick_replays(calls), decomposing_by_node(calls):
        yield {name: lift(listing, calls) for name, listing in listings.items()}
