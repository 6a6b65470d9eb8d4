"""What the integers mean at the ends of a program with quantized inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# ExecuTorch's names and numbers, so that code written for its own QuantizeInputs pass reads our files.
_KEYS = ("scale", "zp", "quant_min", "quant_max", "dtype")
_SCALAR_TYPES = {"uint8": 0, "int8": 1, "int16": 2, "int32": 3, "uint16": 27}
METHOD_PATTERN = rf"(in|out)put\d+_({'|'.join(_KEYS)})"


@dataclass(frozen=True)
class Encoding:
    """An integer `q` stands for `(q - zero_point) * scale`."""

    dtype: str
    scale: float
    zero_point: int
    min: int
    max: int

    def __str__(self) -> str:
        return f"{self.dtype}, scale {self.scale:.6g}, zero point {self.zero_point}"

    def encode(self, x: Tensor) -> Tensor:
        import torch

        steps = (x.float() * (1 / self.scale)).round() + self.zero_point
        return steps.clamp(self.min, self.max).to(getattr(torch, self.dtype))

    def decode(self, q: Tensor) -> Tensor:
        return (q.float() - self.zero_point) * self.scale


@dataclass(frozen=True)
class IntegerIo:
    """By position. A tensor that is not listed has the model's own dtype, as token ids do."""

    inputs: dict[int, Encoding] = field(default_factory=dict)
    outputs: dict[int, Encoding] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    def encode(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.inputs[i].encode(x) if i in self.inputs else x for i, x in enumerate(inputs))

    def decode(self, outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.outputs[i].decode(x) if i in self.outputs else x for i, x in enumerate(outputs))

    def constant_methods(self) -> dict[str, Any]:
        return {
            f"{side}{index}_{key}": value
            for side, encodings in (("input", self.inputs), ("output", self.outputs))
            for index, x in encodings.items()
            for key, value in zip(_KEYS, (x.scale, x.zero_point, x.min, x.max, _SCALAR_TYPES[x.dtype]), strict=True)
        }

    @classmethod
    def from_constants(cls, constants: Mapping[str, Any], inputs: int, outputs: int) -> IntegerIo:
        dtypes = {number: name for name, number in _SCALAR_TYPES.items()}

        def read(side: str, count: int) -> dict[int, Encoding]:
            rows: dict[int, Any] = {i: [constants.get(f"{side}{i}_{key}") for key in _KEYS] for i in range(count)}
            return {i: Encoding(dtypes[row[4]], *row[:4]) for i, row in rows.items() if row[4] in dtypes and row[0]}

        return cls(read("input", inputs), read("output", outputs))
