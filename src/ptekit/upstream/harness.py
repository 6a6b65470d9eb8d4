"""ExecuTorch's test harness."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from executorch.backends.test.harness.stages import ToEdgeTransformAndLower

_stock_init = ToEdgeTransformAndLower.__init__


@functools.wraps(_stock_init)
def _remembering_init(self: Any, *args: Any, **kwargs: Any) -> None:
    _stock_init(self, *args, **kwargs)
    self._ptekit_given = inspect.signature(_stock_init).bind(self, *args, **kwargs).arguments


# The stage forgets its partitioners unless it also gets a default class. It is built before a Tester sees it, so this
# cannot be scoped; but it only takes a note, and the harness's own Tester behaves as before.
ToEdgeTransformAndLower.__init__ = _remembering_init


def partitioners_of(stage: Any) -> list[Any]:
    return list(stage.partitioners or getattr(stage, "_ptekit_given", {}).get("partitioners") or ())


def edge_config_of(stage: Any) -> Any:
    """Give the configuration only if its author chose one."""
    return getattr(stage, "_ptekit_given", {}).get("edge_compile_config")
