"""The number formats that a program can compute in."""

from __future__ import annotations

from enum import Enum

from ptekit.errors import UsageError, did_you_mean


class Precision(str, Enum):  # noqa: UP042  A vendor's Python may have no StrEnum.
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    INT8_DYNAMIC = "int8-dynamic"
    INT4 = "int4"
    A16W16 = "a16w16"
    A16W8 = "a16w8"
    A16W4 = "a16w4"
    A16W4_BLOCK = "a16w4-block"
    A16W2 = "a16w2"
    A8W4 = "a8w4"
    FP16W8 = "fp16w8"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def parse(cls, text: str) -> Precision:
        """Read our name for a precision or a vendor's, in any letter case."""
        spellings = {**{precision.value: precision for precision in cls}, **_OTHER_SPELLINGS}
        name = str(text).removeprefix("torch.").strip().lower().removeprefix("use_").replace("_", "-")
        if name not in spellings:
            raise UsageError(f"unknown precision {text!r}. {did_you_mean(name, cls)}")
        return spellings[name]

    @property
    def is_quantized(self) -> bool:
        return self is not Precision.FP32 and not self.is_narrow_float

    @property
    def is_narrow_float(self) -> bool:
        return self in (Precision.TF32, Precision.FP16, Precision.BF16)

    @property
    def weight_bits(self) -> int | None:
        """The bits of a weight, in a calibrated precision whose weights have a scale for each row."""
        few = {Precision.A16W4: 4, Precision.A8W4: 4, Precision.A16W2: 2}
        return 8 if self in (Precision.INT8, Precision.A16W8) else few.get(self)

    @property
    def needs_calibration(self) -> bool:
        """Whether activation ranges are fixed at export, from data."""
        return self.is_quantized and self not in (Precision.INT8_DYNAMIC, Precision.INT4, Precision.FP16W8)


_OTHER_SPELLINGS = {
    "float32": Precision.FP32,
    "float16": Precision.FP16,
    "bfloat16": Precision.BF16,
    "8a8w": Precision.INT8,
    "a8w8": Precision.INT8,
    "8da8w": Precision.INT8_DYNAMIC,
    "8da4w": Precision.INT4,
    "16a16w": Precision.A16W16,
    "16a8w": Precision.A16W8,
    "16a4w": Precision.A16W4,
    "16a4w-block": Precision.A16W4_BLOCK,
    "16a2w": Precision.A16W2,
    "8a4w": Precision.A8W4,
    "fp16a8w": Precision.FP16W8,
}
