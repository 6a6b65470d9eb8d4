"""Let an output lose an axis when its size is 1, as after `squeeze()`.

A tensor's rank is fixed in ExecuTorch, but a program may jump, and may move any tensor into an output's slot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import combinations
from typing import Any
from unittest.mock import patch

from executorch.exir import schema
from executorch.exir.program import _program

from ptekit.targets.flow import VanishingAxes


def emitting_vanishing_axes(methods: Mapping[str, VanishingAxes]) -> AbstractContextManager[Any]:
    stock = _program.emit_program

    def emit_program(*args: Any, **kwargs: Any) -> Any:
        emitted = stock(*args, **kwargs)
        for plan in emitted.program.execution_plan:
            for output, axes in methods.get(plan.name, {}).items():
                _Epilogue(plan).squeeze(output, axes)
        return emitted

    return patch.object(_program, "emit_program", emit_program)


class _Epilogue:
    def __init__(self, plan: schema.ExecutionPlan) -> None:
        self._plan, self._code = plan, plan.chains[0].instructions

    def squeeze(self, output: int, axes: Sequence[int]) -> None:
        whole = self._plan.outputs[output]
        tensor = self._plan.values[whole].val
        slot = self._plan.outputs[output] = self._value(tensor)
        self._code.append(schema.Instruction(schema.MoveCall(whole, slot)))
        sizes = [
            self._call("aten::sym_size", "int", [whole, self._value(schema.Int(axis))], schema.Int(0))
            for axis in range(len(tensor.sizes))
        ]
        one = self._value(schema.Int(1))
        # Each block runs if all of its axes are 1, so the largest such set has the last word.
        for dropped in (own for count in range(len(axes)) for own in combinations(axes, count + 1)):
            jumps = []
            for axis in dropped:
                is_one = self._call("executorch_prim::eq", "Scalar", [sizes[axis], one], schema.Bool(False))
                jumps.append(schema.JumpFalseCall(is_one, -1))
                self._code.append(schema.Instruction(jumps[-1]))
            kept = [axis for axis in range(len(sizes)) if axis not in dropped]
            view = replace(
                tensor,
                sizes=[tensor.sizes[axis] for axis in kept],
                dim_order=list(range(len(kept))),
                allocation_info=None,
            )
            shape = self._value(schema.IntList([sizes[axis] for axis in kept]))
            squeezed = self._call("executorch_prim::et_view", "default", [whole, shape], view)
            self._code.append(schema.Instruction(schema.MoveCall(squeezed, slot)))
            for jump in jumps:
                jump.destination_instruction = len(self._code)
        self._code.append(schema.Instruction(schema.MoveCall(one, one)))  # A jump must land on an instruction.

    def _value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1

    def _call(self, name: str, overload: str, arguments: list[int], result: Any) -> int:
        operators, operator, place = self._plan.operators, schema.Operator(name, overload), self._value(result)
        if operator not in operators:
            operators.append(operator)
        self._code.append(schema.Instruction(schema.KernelCall(operators.index(operator), [*arguments, place])))
        return place
