"""Help torch.export through everyday code that it stops at, and note what the trace takes for granted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ptekit.upstream.tracing.encoders import like_eager_encoders
from ptekit.upstream.tracing.sizes import Shadow, following_sizes
from ptekit.upstream.tracing.watch import Watch


@contextmanager
def lenient_tracing(watch: Watch, shadows: frozenset[Shadow]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in (*watch.patches(), *following_sizes(shadows), *like_eager_encoders()):
            stack.enter_context(manager)
        yield
