"""Note the lines of a model's code that one trace cannot speak for."""

from __future__ import annotations

import dis
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ptekit.errors import PtekitError, is_model_code, model_line
from ptekit.upstream.tracing.sizes import BUILT_INS, Shadow

_CONVERSIONS = {
    torch.SymBool: ("__bool__",),
    torch.SymInt: ("__bool__", "__int__", "__index__"),
    torch.SymFloat: ("__int__", "__float__"),
}


class Watch:
    def __init__(self) -> None:
        self.fixed_at: list[str] = []
        """Where a dynamic size became a constant."""
        self.narrowed_at: list[str] = []
        """Where the range of one shrank."""
        self.conditions: dict[Any, str] = {}
        """What Python's own branches and conversions found true of the example's sizes, and where."""
        self.shadows: set[Shadow] = set()
        """The built-ins that made such a conversion."""
        self.assignments: dict[tuple[int, str], str] = {}
        """Where each attribute was set, by its module's id and its name."""
        self.assertions: list[str] = []
        """Tests of a tensor's values that could only raise, and were left out."""
        self._outside = len(traceback.extract_stack())

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield _around(ShapeEnv, "_set_replacement", self._replace_size)
        yield _around(ShapeEnv, "_refine_ranges", self._narrow_sizes)
        yield _around(nn.Module, "__setattr__", self._assign)
        yield _around(torch.Tensor, "__bool__", self._test_values)
        yield _around(torch._VF, "_pack_padded_sequence", self._refuse_packing)
        for kind, names in _CONVERSIONS.items():
            for name in names:
                yield _around(kind, name, self._convert_size)

    def _line(self) -> str | None:
        return model_line(traceback.extract_stack()[self._outside :])

    def _replace_size(self, stock: Any, _: FrameType, shapes: ShapeEnv, symbol: Any, value: Any, *others: Any) -> Any:
        if value.is_number and (line := self._line()):
            self.fixed_at.append(line)
        return stock(shapes, symbol, value, *others)

    def _narrow_sizes(self, stock: Any, _: FrameType, shapes: ShapeEnv, condition: Any) -> None:
        before = dict(shapes.var_to_range)
        stock(shapes, condition)
        if before != shapes.var_to_range and (line := self._line()):
            self.narrowed_at.append(line)

    def _refuse_packing(self, stock: Any, _: FrameType, *args: Any) -> Any:
        if torch._guards.active_fake_mode() is None:
            return stock(*args)
        raise PtekitError(
            f"a packed sequence has sizes that depend on a tensor's values, at {self._line()}\n"
            "  Pass the padded tensor to the layer, and gather each row's output at its length."
        )

    def _assign(self, stock: Any, caller: FrameType, module: nn.Module, name: str, value: Any) -> None:
        if is_model_code(caller.f_code.co_filename):
            self.assignments.setdefault((id(module), name), _line_of(caller))
        stock(module, name, value)

    def _test_values(self, stock: Any, caller: FrameType, x: torch.Tensor) -> bool:
        is_traced = torch._guards.active_fake_mode() is not None  # Not so in another thread.
        if is_traced and is_model_code(caller.f_code.co_filename) and (passing := _passing_answer(caller)) is not None:
            frames = [frame for frame, _ in traceback.walk_stack(caller)][: -self._outside]
            if not any(_catches(frame) for frame in frames if is_model_code(frame.f_code.co_filename)):
                self.assertions.append(_line_of(caller))
                return passing
        return bool(stock(x))

    def _convert_size(self, stock: Any, caller: FrameType, size: Any) -> Any:
        expression = getattr(size.node, "expr", sympy.true)
        if not expression.free_symbols or not is_model_code(caller.f_code.co_filename):
            return stock(size)
        value, line = stock(size), _line_of(caller)
        if isinstance(value, bool):
            truth = expression if isinstance(size, torch.SymBool) else sympy.Ne(expression, 0)
            self.conditions.setdefault(truth if value else sympy.Not(truth), line)
        else:
            self.conditions.setdefault(sympy.Eq(expression, value), line)
            called = (name for name in BUILT_INS if re.search(rf"\b{name}\(", line) or not _has_source(caller))
            self.shadows.update((caller.f_globals["__name__"], name) for name in called if name not in caller.f_globals)
        return value


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """The wrapper gets the original, the caller's frame, and the arguments."""
    stock = getattr(owner, name)
    return patch.object(owner, name, lambda *args: wrapper(stock, inspect.currentframe().f_back, *args))  # type: ignore[union-attr]


def _line_of(frame: FrameType) -> str:
    return model_line(traceback.extract_stack(frame, limit=1)) or frame.f_code.co_name


def _has_source(frame: FrameType) -> bool:
    return bool(traceback.extract_stack(frame, limit=1)[0].line)


def _passing_answer(frame: FrameType) -> bool | None:
    """If one answer to the test that the frame is making leads straight to `raise`, give the other."""
    code = [x for x in dis.get_instructions(frame.f_code) if x.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    jump, *following = (x for x in code if x.offset >= frame.f_lasti)
    if not (kind := re.fullmatch(r"POP_JUMP_(?:FORWARD_)?IF_(TRUE|FALSE)", jump.opname)):
        return None
    jumps_if = kind[1] == "TRUE"
    if _raises(following):
        return jumps_if
    return not jumps_if if _raises([x for x in code if x.offset >= jump.argval]) else None


def _catches(frame: FrameType) -> bool:
    """Tell whether the frame is within a `try` that has an `except`, where raising is a branch like any other."""
    code, place, passed = dis.Bytecode(frame.f_code), frame.f_lasti, set()
    while entry := next((x for x in code.exception_entries if x.start <= place < x.end and x not in passed), None):  # type: ignore[attr-defined]
        handler = [x.opname for x in code if x.offset >= entry.target][:12]
        if "WITH_EXCEPT_START" not in handler[:2] and ("CHECK_EXC_MATCH" in handler or handler[1] == "POP_TOP"):
            return True
        passed.add(entry)
        place = entry.target
    return False


def _raises(code: Sequence[dis.Instruction]) -> bool:
    end = next(x for x in code if x.opcode in dis.hasjrel or x.opname.startswith(("RETURN", "RAISE", "RERAISE")))
    return end.opname == "RAISE_VARARGS"
