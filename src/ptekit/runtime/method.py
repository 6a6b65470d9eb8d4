"""One method of a .pte as a callable."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ptekit import metadata
from ptekit.binary import Binary, constant_names
from ptekit.errors import PtekitError, explained
from ptekit.limits import TENSOR_BYTES, require_within
from ptekit.runtime import host
from ptekit.runtime.session import Session
from ptekit.signature import TensorSpec
from ptekit.targets.base import Target
from ptekit.tensors import Tensors, named_leaves, stand_in, unpack
from ptekit.worker import shared_worker


class LoadedMethod:
    def __init__(self, binary: Binary, name: str, target: Target, origin: str, shared: Session | None = None) -> None:
        """`shared` is for a method that has state in common with others."""
        self.binary, self.name, self.target, self._shared = binary, name, target, shared
        (description, self._example), largest_inputs, self.integer_io = shared_worker().call(
            f"reading {origin}", host.describe, binary.pte, name, constant_names(name)
        )
        self._numbers = host.number_inputs(binary.pte, name)
        self.metadata = metadata.read(description, origin)
        as_floats = _retyped(largest_inputs, dict.fromkeys(self.integer_io.inputs, "float32"))
        self.inputs: Sequence[TensorSpec] = self.metadata.signature.inputs if self.metadata else as_floats

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the result nested as the module's was. A bare or foreign file returns a tensor or a flat tuple.

        A file with quantized inputs takes floats and returns floats, or takes its own integers and returns integers.
        """
        encodings = self.integer_io.inputs
        if encodings and not any(torch.as_tensor(x).is_floating_point() for x in _arrays_in((args, kwargs))):
            specs = _retyped(self.inputs, {index: encoding.dtype for index, encoding in encodings.items()})
            outputs = self._session.run(self.bind(args, kwargs, specs), self.name)
        else:
            outputs = self.run(self.bind(args, kwargs))
        if self.metadata:
            return self.metadata.signature.outputs.build(iter(outputs))
        return outputs[0] if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        return f"{self.name}({'; '.join(map(str, self.inputs))})"

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any], specs: Sequence[TensorSpec] = ()) -> Tensors:
        if self.metadata:
            return self.metadata.signature.model_copy(update={"inputs": specs or self.inputs}).bind(args, kwargs)
        if kwargs:
            raise PtekitError("this file does not hold its inputs' names. Pass the tensors by position, in order.")
        # Through NumPy, a float keeps all its digits.
        values = [
            np.asarray(leaf) if isinstance(leaf, int | float) and self._numbers else leaf
            for _, leaf in named_leaves(args)
        ]
        return self.conform(_arrays_in(values), specs)

    def conform(self, values: Sequence[Any], specs: Sequence[TensorSpec] = ()) -> Tensors:
        """Check and convert a flat list of tensors or arrays."""
        if len(values) != len(self.inputs):
            raise PtekitError(f"got {len(values)} tensors, but the program takes {'; '.join(map(str, self.inputs))}.")
        tensors = tuple(spec.convert(value) for spec, value in zip(specs or self.inputs, values, strict=True))
        if self.metadata:
            self.metadata.signature.require_fit(tensors)
        return tensors

    def run(self, inputs: Tensors) -> Tensors:
        """Run on flat inputs, in the model's own dtypes."""
        if self.metadata and self.metadata.generation:
            self.metadata.generation.require_fit(*inputs)
        return self.integer_io.decode(self._session.run(self.integer_io.encode(inputs), self.name))

    def open(self) -> None:
        """Load it now, rather than at its first call."""
        self._session  # noqa: B018

    def example(self) -> Tensors:
        """Give the example inputs in the file, or else made-up ones of the right shapes."""
        if self._example is not None:
            with explained("the example inside the program is damaged", "Export it again."):
                return unpack(self._example)
        rng = np.random.default_rng(0)
        shapes = self.metadata.example_shapes if self.metadata else [spec.sizes_at(1) for spec in self.inputs]
        require_within(
            4 * sum(map(math.prod, shapes)), TENSOR_BYTES, "bytes", "its example", "Pass inputs of your own."
        )
        if self.metadata and self.metadata.preprocess:
            return self.metadata.preprocess.invent(rng, shapes[0])
        made_up = (stand_in(rng, shape, spec.torch_dtype) for spec, shape in zip(self.inputs, shapes, strict=True))
        return tuple(x.new_tensor(self._numbers[i]) if i in self._numbers else x for i, x in enumerate(made_up))

    @cached_property
    def _session(self) -> Session:
        has_state = not self.metadata or self.metadata.has_state
        return self._shared or Session(self.binary, self.target, self.name, may_have_state=has_state)


def _arrays_in(value: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(value) if isinstance(leaf, torch.Tensor | np.ndarray)]


def _retyped(specs: Sequence[TensorSpec], dtypes: dict[int, str]) -> tuple[TensorSpec, ...]:
    return tuple(spec.model_copy(update={"dtype": dtypes.get(index, spec.dtype)}) for index, spec in enumerate(specs))
