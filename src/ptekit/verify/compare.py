"""Decide whether one result is close enough to another."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ptekit.tensors import Tensors, dtype_name

# Values this large stand for minus infinity in masks. They would drown every other value's error.
_HUGE = 1e30
# Kernels approximate functions such as tanh to about this share of a tensor's power, however quiet the channel.
_KERNEL_NOISE = 1e-12
_ENOUGH_VALUES = 8


@dataclass(frozen=True)
class Trial:
    """One call's results."""

    name: str
    inputs: Tensors
    expected: Tensors
    actual: Tensors
    tolerated: Tensors | None = None
    """Another result that is known to be acceptable. Its distance from `expected` is the yardstick."""


@dataclass(frozen=True)
class Gate:
    """A result passes if it reaches `min_db`, or if its noise is within a margin of the yardstick's."""

    min_db: float
    margin_db: float
    channel_margin_db: float | None
    """With None, channels are not judged."""
    floor_db: float = -math.inf
    """No yardstick excuses a whole output below this."""
    integer_db: float = math.inf
    """What is enough for an integer output, if less than `min_db`."""
    stray_calls: int = 0
    """How many of its worst calls a channel is judged without, if that leaves most of them."""


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


def powers(expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
    """Give each element's signal and noise. Integers are right or wrong, so 20 dB means that 1% of them differ."""
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    if not expected.is_floating_point():
        return torch.ones(expected.shape, dtype=torch.float64), (expected != actual).double()
    signal, noise = expected.double().square(), (expected.double() - actual).square_()
    if not noise.sum().isfinite() or signal.sum() >= _HUGE**2:
        is_special = ~(expected.abs() < _HUGE)
        is_alike = (expected.isnan() & actual.isnan()) | ((actual.abs() >= _HUGE) & (actual.sign() == expected.sign()))
        signal = signal.masked_fill(is_special, 0)
        noise = torch.where(is_special, torch.where(is_alike, 0, math.inf), noise.nan_to_num(math.inf, math.inf))
    return signal, noise


def mismatch(name: str, expected: Tensors, actual: Tensors, outputs: Sequence[str]) -> str | None:
    """Describe a difference in the number, shapes or dtypes of the outputs."""
    if len(actual) != len(expected) or len(expected) != len(outputs):
        return f"On {name} the file gives {len(actual)} outputs, and the model {len(expected)}"
    for output, right, got in zip(outputs, expected, actual, strict=True):
        if (right.shape, right.dtype) != (got.shape, got.dtype):
            forms = [f"{dtype_name(x.dtype)}{list(x.shape)}" for x in (got, right)]
            return f"On {name} the file's {output} is {forms[0]}, and the model's {forms[1]}"
    return None


def are_close(expected: Tensors, actual: Tensors, least_db: float) -> bool:
    if mismatch("", expected, actual, [""] * len(expected)):
        return False
    (meter := Meter(len(expected))).add(expected, actual)
    return min(meter.sqnr_db()) >= least_db


def faults(trials: Sequence[Trial], outputs: Sequence[str], gate: Gate) -> list[str]:
    """Judge each output on each input and channel by channel, and describe the first fault of each."""
    found = (next(_output_faults(trials, index, name, gate), None) for index, name in enumerate(outputs))
    return [fault for fault in found if fault]


def lost_channels(trials: Sequence[Trial], index: int, least_db: float) -> tuple[int, int, int]:
    """Count the channels of an output that fall below `least_db`, and all its channels; then give the axis.

    A channel that is mostly zero, as after a ReLU, says little, and is not counted as lost.
    """
    counts = [(0, 1, 0)]
    _, channels = _sums(trials, index)
    for (axis, size), sums in channels.items():
        signal, noise, _, nonzero = sums.totals
        if sums.count >= _ENOUGH_VALUES:
            counts.append((int(((signal < noise * _ratio(least_db)) & (nonzero > sums.count / 2)).sum()), size, axis))
    return max(counts, key=lambda count: count[0] / count[1])


@dataclass
class _Sums:
    """Signal, noise, yardstick and the number of nonzero values, each summed over `count` elements."""

    totals: Tensor
    count: int


def _parts(trial: Trial, index: int) -> list[Tensor]:
    signal, noise = powers(trial.expected[index], trial.actual[index])
    tolerated = powers(trial.expected[index], trial.tolerated[index])[1].nan_to_num(0, 0) if trial.tolerated else None
    return [signal, noise, noise.new_zeros(()).expand(noise.shape) if tolerated is None else tolerated, signal > 0]


def _sums(
    trials: Sequence[Trial], index: int, stray_calls: int = 0
) -> tuple[list[tuple[str, _Sums]], dict[tuple[int, int], _Sums]]:
    """Sum one output over each trial, and over each channel of all trials, by axis and size."""
    wholes = []
    channels: dict[tuple[int, int], list[_Sums]] = defaultdict(list)
    for trial in trials:
        x = trial.expected[index]
        if not x.numel():
            continue
        parts = _parts(trial, index)
        wholes.append((trial.name, _Sums(torch.stack([part.sum().double() for part in parts]), x.numel())))
        if x.ndim and x.is_floating_point():
            # Channels come second in a feature map, and last in a sequence.
            for axis in {min(1, x.ndim - 1), x.ndim - 1}:
                totals = [part.movedim(axis, 0).reshape(x.shape[axis], -1).sum(1).double() for part in parts]
                channels[axis, x.shape[axis]].append(_Sums(torch.stack(totals), x.numel() // x.shape[axis]))
    return wholes, {
        key: _pooled_without_worst(sums, min(stray_calls, (len(sums) - 1) // 2)) for key, sums in channels.items()
    }


def _output_faults(trials: Sequence[Trial], index: int, output: str, gate: Gate) -> Iterator[str]:
    wholes, channels = _sums(trials, index, gate.stray_calls)
    if not wholes:
        return
    is_integer = not (trials[0].expected[index].is_floating_point() or trials[0].expected[index].is_complex())
    yield from _whole_faults(
        wholes, output, replace(gate, min_db=min(gate.min_db, gate.integer_db)) if is_integer else gate
    )
    for (axis, _), sums in channels.items():
        yield from _channel_faults(sums, f"along axis {axis} of {output}", gate)


def _whole_faults(wholes: list[tuple[str, _Sums]], output: str, gate: Gate) -> Iterator[str]:
    pooled = _pooled([sums for _, sums in wholes])
    # A few numbers may all fall near zero by chance, so the other inputs set a lower bound on both scales.
    typical_signal, _, typical_yardstick, _ = (
        torch.stack([sums.totals / sums.count for _, sums in wholes]).median(0).values.tolist()
    )
    for name, sums in [*wholes, ("all inputs together", pooled)]:
        signal, noise, yardstick, _ = (sums.totals / sums.count).tolist()
        scale, chance = max(signal, typical_signal), _chance(sums.count)
        excused = max(yardstick, typical_yardstick) * _ratio(gate.margin_db) * chance
        if gate.floor_db > -math.inf:
            excused = min(excused, scale * chance / _ratio(gate.floor_db))
        allowed = max(scale / _ratio(gate.min_db), excused)
        if noise > allowed:
            yield _shortfall(f"{output} on {name}", signal, noise, allowed)


def _channel_faults(sums: _Sums, place: str, gate: Gate) -> Iterator[str]:
    if gate.channel_margin_db is None:
        return
    signal, noise, yardstick, _ = sums.totals / sums.count
    # A channel that is exactly zero in eager, as after a ReLU, has no yardstick of its own.
    typical = yardstick[yardstick > 0].median() if yardstick.any() else 0.0
    excused = yardstick.clamp(min=typical) * _ratio(gate.channel_margin_db) * _chance(sums.count)
    allowed = torch.maximum(signal / _ratio(gate.min_db), excused).clamp(min=_KERNEL_NOISE * signal.mean())
    if (noise > allowed).any():
        worst = int((noise / allowed).nan_to_num(0).argmax())
        yield _shortfall(f"channel {worst} {place}", float(signal[worst]), float(noise[worst]), float(allowed[worst]))


def _shortfall(what: str, signal: float, noise: float, allowed: float) -> str:
    if noise == math.inf:
        return f"{what} has NaN or infinity in the wrong places"
    if signal == 0:
        return f"{what} should be zero, but is off by {math.sqrt(noise):.2g}"
    return f"{what} reaches {decibels(signal, noise):.1f} dB, and needs {decibels(signal, allowed):.1f}"


def _pooled(sums: Sequence[_Sums]) -> _Sums:
    return _Sums(torch.stack([part.totals for part in sums]).sum(0), sum(part.count for part in sums))


def _pooled_without_worst(sums: Sequence[_Sums], dropped: int) -> _Sums:
    """For sums by channel. Each channel has its own worst calls."""
    if not dropped:
        return _pooled(sums)
    totals, counts = torch.stack([part.totals for part in sums]), torch.tensor([part.count for part in sums])
    kept = (totals[:, 1] / counts[:, None]).argsort(0)[:-dropped]
    count = int(counts.sort().values[:-dropped].sum())
    return _Sums(
        totals.gather(0, kept[:, None].expand(-1, totals.shape[1], -1)).sum(0) * count / counts[kept].sum(0), count
    )


def _ratio(db: float) -> float:
    return float(10 ** (db / 10))


def _chance(count: int) -> float:
    """Bound how far the mean square of `count` random errors exceeds its expectation (Laurent and Massart, 2000)."""
    log_odds = 8
    return 1 + 2 * math.sqrt(log_odds / count) + 2 * log_odds / count


class Meter:
    """Each output's SQNR over a stream of results."""

    def __init__(self, outputs: int) -> None:
        self._totals = torch.zeros(outputs, 2, dtype=torch.float64)

    def add(self, expected: Tensors, actual: Tensors) -> None:
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            self._totals[index] += torch.stack([part.sum() for part in powers(*pair)])

    def sqnr_db(self) -> list[float]:
        return [round(decibels(signal, noise), 2) for signal, noise in self._totals.tolist()]
