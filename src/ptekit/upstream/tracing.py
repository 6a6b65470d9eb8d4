"""Help torch.export through everyday code that it stops at, and find the line where it loses a dynamic size."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.modules import transformer

from ptekit.errors import users_line
from ptekit.upstream.torch_internals import SIZE_FUNCTIONS


@contextmanager
def lenient_tracing() -> Iterator[list[str]]:
    """Give a list that gains the user's line wherever a dynamic size becomes a constant."""
    lines: list[str] = []
    replace, outside = ShapeEnv._set_replacement, len(traceback.extract_stack())

    def note_line(shapes: ShapeEnv, symbol: Any, value: Any, *others: Any) -> Any:
        if value.is_number and (line := users_line(traceback.extract_stack()[outside:])):
            lines.append(line)
        return replace(shapes, symbol, value, *others)

    with ExitStack() as stack:
        stack.enter_context(patch.object(ShapeEnv, "_set_replacement", note_line))
        # It looks at a mask's values only to give attention a hint.
        stack.enter_context(
            patch.object(transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal))
        )
        for name, symbolic in SIZE_FUNCTIONS.items():
            stack.enter_context(patch.object(math, name, partial(_on_sizes_too, getattr(math, name), symbolic)))
        yield lines


def _on_sizes_too(plain: Callable[[Any], Any], symbolic: Callable[[Any], Any], x: Any) -> Any:
    return symbolic(x) if isinstance(x, torch.SymInt | torch.SymFloat) else plain(x)
