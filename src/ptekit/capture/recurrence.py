"""Recurrent layers over a dynamic length, which torch.export would fix at the example's.

They are unrolled to the greatest length, and a step past the end of the input leaves the state as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ptekit.errors import PtekitError
from ptekit.upstream.torch_internals import largest

MOST_STEPS = 512

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]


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


class UnrolledRecurrence(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has its batch sizes second, and so a list where the flag for biases is.
        if func in _CELLS and isinstance(args[3], bool) and isinstance(args[0].shape[int(args[8])], torch.SymInt):
            return _run(_CELLS[func], *args)
        return func(*args, **(kwargs or {}))


def _run(
    cell: Cell,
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
    length, steps, passes = x.shape[0], largest(x.shape[0]), layers * directions
    if steps * passes > MOST_STEPS:
        raise PtekitError(
            f"a recurrent layer is unrolled to its greatest length, and {steps * passes} steps in all are over the "
            f"limit of {MOST_STEPS}.\n  Lower the maximum, or export one step and keep the state outside."
        )
    times = torch.arange(steps)
    x, is_real = x.index_select(0, times.clamp(max=length - 1)), times < length
    states, each, finals = (initial,) if isinstance(initial, Tensor) else initial, len(weights) // passes, []
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own, order = weights[number * each : (number + 1) * each], range(steps)[:: -1 if number % directions else 1]
            output, final = _pass(cell, x, is_real, tuple(part[number] for part in states), own, has_biases, order)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1)
    x = x.index_select(0, torch.arange(length))
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _pass(
    cell: Cell, x: Tensor, is_real: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool, order: range
) -> tuple[Tensor, State]:
    biases = weights[2:4] if has_biases else (None, None)
    given, outputs = functional.linear(x, weights[0], biases[0]), {}
    for time in order:
        new = cell(given[time], functional.linear(state[0], weights[1], biases[1]), state)
        if len(weights) % 2:  # The last is an LSTM's projection.
            new = functional.linear(new[0], weights[-1]), new[1]
        state = tuple(torch.where(is_real[time], after, before) for after, before in zip(new, state, strict=True))
        outputs[time] = state[0]
    return torch.stack([outputs[time] for time in sorted(outputs)]), state
