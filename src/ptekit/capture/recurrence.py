"""Recurrent layers over a dynamic length, which torch.export would fix at the example's.

They become a loop or, for a target that has none, are unrolled to the greatest length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ptekit.errors import PtekitError
from ptekit.upstream.torch_internals import largest, loop

MOST_STEPS = 512

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
Step = Callable[[Tensor, State, Sequence[Tensor]], State]


def _lstm(given: Tensor, recalled: Tensor, state: State) -> State:
    enter, forget, new, leave = (given + recalled).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(given: Tensor, recalled: Tensor, state: State) -> State:
    width = state[0].shape[-1]
    reset, keep = (given[..., :-width] + recalled[..., :-width]).sigmoid().chunk(2, -1)
    new = (given[..., -width:] + reset * recalled[..., -width:]).tanh()
    return (new + keep * (state[0] - new),)


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda given, recalled, _: ((given + recalled).tanh(),),
    torch.rnn_relu: lambda given, recalled, _: ((given + recalled).relu(),),
}


class DynamicRecurrence(TorchFunctionMode):
    def __init__(self, has_loops: bool) -> None:
        super().__init__()
        self._has_loops = has_loops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has its batch sizes second, and so a list where the flag for biases is.
        if func in _CELLS and isinstance(args[3], bool) and isinstance(args[0].shape[int(args[8])], torch.SymInt):
            return _run(_CELLS[func], self._has_loops, *args)
        return func(*args, **(kwargs or {}))


def _run(
    cell: Cell,
    has_loops: bool,
    x: Tensor,
    initial: Tensor | State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    _dropout: float,
    _train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    x, directions = x.transpose(0, 1) if batch_first else x, 1 + bidirectional
    passes = layers * directions
    if not has_loops and (steps := largest(x.shape[0]) * passes) > MOST_STEPS:
        raise PtekitError(
            f"for this target a recurrent layer is unrolled to its greatest length, and {steps} steps in all are over "
            f"the limit of {MOST_STEPS}.\n  Lower the maximum, or export one step and keep the state outside."
        )

    def step(given: Tensor, state: State, own: Sequence[Tensor]) -> State:
        new = cell(given, functional.linear(state[0], own[0], own[1] if has_biases else None), state)
        return (functional.linear(new[0], own[-1]), new[1]) if len(own) > 1 + has_biases else new  # A projection.

    states, each, finals = (initial,) if isinstance(initial, Tensor) else initial, len(weights) // passes, []
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own, is_backward = weights[number * each : (number + 1) * each], number % directions
            given = functional.linear(x.flip(0) if is_backward else x, own[0], own[2] if has_biases else None)
            recurrent = (own[1], *own[3:]) if has_biases else own[1:]
            output, final = (_looped if has_loops else _unrolled)(
                step, given, tuple(x[number] for x in states), recurrent
            )
            outputs.append(output.flip(0) if is_backward else output)
            finals.append(final)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _looped(step: Step, given: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
    count, batch = len(state), given.shape[1]

    def body(*values: Tensor) -> list[Tensor]:
        new = step(values[count], values[:count], values[count + 1 :])
        return [*new, new[0].clone()]

    # The runtime cannot resize what a loop carries.
    *final, outputs = loop(body, [_longest(x, 0).clone() for x in state], [_longest(given, 1)], weights)
    return _first(outputs, 1, batch), tuple(_first(x, 0, batch) for x in final)


def _unrolled(step: Step, given: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
    """A step past the end of the input leaves the state as it was."""
    length, outputs = given.shape[0], []
    for own, is_real in zip(_longest(given, 0), torch.arange(largest(length)) < length, strict=True):
        state = tuple(torch.where(is_real, *pair) for pair in zip(step(own, state, weights), state, strict=True))
        outputs.append(state[0])
    return _first(torch.stack(outputs), 0, length), state


def _longest(x: Tensor, axis: int) -> Tensor:
    size = x.shape[axis]
    return x if isinstance(size, int) else x.index_select(axis, torch.arange(largest(size)).clamp(max=size - 1))


def _first(x: Tensor, axis: int, size: int) -> Tensor:
    return x if isinstance(size, int) else x.index_select(axis, torch.arange(size))
