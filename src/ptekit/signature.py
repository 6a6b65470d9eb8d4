"""What a program takes and returns, and how a Python call maps onto its flat list of tensors."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ptekit.errors import PtekitError
from ptekit.schema import Schema
from ptekit.tensors import Tensors, children, dtype_name, named_leaves


class Axis(Schema):
    """A dynamic size. Axes with the same `symbol` grow together, each from its `min` by its own `step`."""

    symbol: str
    min: int
    max: int
    step: int = 1

    def __str__(self) -> str:
        return f"{self.min}..{self.max}" + (f" by {self.step}" if self.step > 1 else "")

    def at(self, fraction: float) -> int:
        return self.min + self.step * round(fraction * (self.max - self.min) / self.step)


class TensorSpec(Schema):
    name: str
    dtype: str
    shape: tuple[int | Axis, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype = getattr(torch, self.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise PtekitError(f"{self.name} has the unknown dtype {self.dtype!r}. Use one such as float32 or int64.")
        return dtype

    @property
    def axes(self) -> dict[int, Axis]:
        return {index: size for index, size in enumerate(self.shape) if isinstance(size, Axis)}

    def sizes_at(self, fraction: float) -> tuple[int, ...]:
        """Give the shape with every dynamic axis that far from its smallest size to its largest."""
        return tuple(size if isinstance(size, int) else size.at(fraction) for size in self.shape)

    def nearest(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Give the shape within bounds that is closest to `shape`."""
        if len(shape) != len(self.shape):
            raise PtekitError(f"input {self.name} needs {len(shape)} axes, but its shape has {len(self.shape)}.")
        return tuple(
            min(max(size, low), high) for size, low, high in zip(shape, self.sizes_at(0), self.sizes_at(1), strict=True)
        )

    def accepts(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            size == wanted if isinstance(wanted, int) else size in range(wanted.min, wanted.max + 1, wanted.step)
            for size, wanted in zip(shape, self.shape, strict=True)
        )

    def convert(self, value: Tensor | np.ndarray[Any, Any]) -> Tensor:
        """Convert between widths of float or of integer. Raw pixels passed as floats would be silently wrong."""
        x = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        if x.is_floating_point() != self.torch_dtype.is_floating_point:
            raise PtekitError(f"input {self.name} is {dtype_name(x.dtype)}, but the model takes {self.dtype}.")
        converted = x.to("cpu", self.torch_dtype)
        if (
            x.dtype != converted.dtype
            and not x.is_floating_point()
            and not torch.equal(converted.long(), x.to("cpu", torch.long))
        ):
            raise PtekitError(f"input {self.name} has values that do not fit the model's {self.dtype}.")
        return converted


class Record(dict[str, Any]):
    """Stands in for a dataclass or named tuple that the model returned: read it by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __missing__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


class Layout(Schema):
    """The nesting of a model's result."""

    kind: Literal["tensor", "constant", "gap", "tuple", "list", "dict", "record"]
    keys: tuple[str | int, ...] = ()
    items: tuple[Layout, ...] = ()
    constant: bool | int | float | str | None = None

    @classmethod
    def of(cls, value: Any) -> Layout:
        if isinstance(value, Tensor):
            return cls(kind="tensor")
        found = children(value)
        if found is None:
            is_constant = value is None or type(value) in (bool, int, float, str)
            return cls(kind="constant", constant=value) if is_constant else cls(kind="gap")
        keys = getattr(value, "_fields", None) or [key if isinstance(key, int) else str(key) for key, _ in found]
        kind: Any = "record" if hasattr(value, "_fields") or not isinstance(value, list | tuple) else "tuple"
        if type(value) in (dict, list):
            kind = type(value).__name__
        return cls(kind=kind, keys=tuple(keys), items=tuple(cls.of(item) for _, item in found))

    def build(self, tensors: Iterator[Any]) -> Any:
        if self.kind in ("tensor", "constant", "gap"):
            return next(tensors) if self.kind == "tensor" else self.constant
        items = [item.build(tensors) for item in self.items]
        if self.kind in ("tuple", "list"):
            return tuple(items) if self.kind == "tuple" else items
        return (dict if self.kind == "dict" else Record)(zip(self.keys, items, strict=True))  # type: ignore[arg-type]

    @property
    def has_gaps(self) -> bool:
        """Whether some part, such as a computed Python number, cannot be rebuilt and comes back as None."""
        return self.kind == "gap" or any(item.has_gaps for item in self.items)

    def tensor_names(self, name: str = "") -> Iterator[str]:
        if self.kind == "tensor":
            yield name or "output"
        for key, item in zip(self.keys, self.items, strict=True):
            yield from item.tensor_names(f"{name}.{key}" if name else f"output.{key}" if isinstance(key, int) else key)


class Signature(Schema):
    inputs: tuple[TensorSpec, ...]
    positional: tuple[str, ...]
    """The names of the arguments that can be passed by position."""
    baked: dict[str, str]
    """A description of each plain argument that was fixed at export."""
    outputs: Layout

    @property
    def output_names(self) -> list[str]:
        return list(self.outputs.tensor_names())

    def name_leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise PtekitError(f"got {len(args)} arguments, but the model takes {self._listing()}.")
        return dict(named_leaves({**dict(zip(self.positional, args, strict=False)), **kwargs}))

    def pick(self, leaves: Mapping[str, Any]) -> Tensors:
        """Select the inputs from the named leaves of a call, in the program's order and dtypes."""
        for spec in self.inputs:
            if not isinstance(leaves.get(spec.name), Tensor | np.ndarray | np.generic):
                raise PtekitError(f"there is no tensor for input {spec.name}. The model takes {self._listing()}.")
        return self.convert([leaves[spec.name] for spec in self.inputs])

    def convert(self, values: Sequence[Any]) -> Tensors:
        return tuple(spec.convert(value) for spec, value in zip(self.inputs, values, strict=True))

    def misfit(self, tensors: Tensors) -> str | None:
        """Say why the program cannot take these shapes, if it cannot."""
        steps: dict[str, int] = {}
        for spec, x in zip(self.inputs, tensors, strict=True):
            if not spec.accepts(x.shape):
                return f"{spec.name} has the shape {list(x.shape)}, but the program takes {spec}"
            for index, axis in spec.axes.items():
                step = (x.shape[index] - axis.min) // axis.step
                if steps.setdefault(axis.symbol, step) != step:
                    return f"axis {index} of {spec.name} has size {x.shape[index]}, which does not match the other axes"
        return None

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensors:
        """Turn a call like the module's into the program's inputs, refusing whatever the program would ignore."""
        leaves = self.name_leaves(args, kwargs)
        tensors = self.pick(leaves)
        for name in leaves.keys() - {spec.name for spec in self.inputs}:
            if name not in self.baked and leaves[name] is not None:
                raise PtekitError(f"the program has no input {name}. It takes {self._listing()}.")
            if name in self.baked and self.baked[name] != baked_text(leaves[name]):
                raise PtekitError(f"{name} was fixed to {self.baked[name]} at export. Export again to change it.")
        self.require_fit(tensors)
        return tensors

    def require_fit(self, tensors: Tensors) -> None:
        if reason := self.misfit(tensors):
            raise PtekitError(f"{reason}. To take other sizes, export with --shape or dynamic_shapes=.")

    def _listing(self) -> str:
        return "; ".join(map(str, self.inputs))


def baked_text(value: Any) -> str:
    """Describe an argument that is not a tensor, so that another value differs. Text may be the user's data."""
    if isinstance(value, bool | int | float | None) and not isinstance(value, Enum):
        return repr(value)
    # The default `repr` holds only an address, and NumPy's leaves out values.
    text = repr(value.tolist() if isinstance(value, np.ndarray) else value)
    return f"a {type(value).__name__} ({hashlib.sha256(re.sub(r'0x[0-9a-f]+', '', text).encode()).hexdigest()[:8]})"
