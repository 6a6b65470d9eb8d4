"""The worker's side of a session: it holds the loaded programs."""

from __future__ import annotations

import gc
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ptekit.binary import FORWARD, Binary
from ptekit.errors import PtekitError
from ptekit.formats.flatbuffer import reading
from ptekit.formats.pte import read_methods
from ptekit.integer_io import METHOD_PATTERN, IntegerIo
from ptekit.report import Latency
from ptekit.runtime import latest
from ptekit.signature import TensorSpec
from ptekit.targets.base import Target
from ptekit.targets.flow import Forward
from ptekit.tensors import pack, unpack
from ptekit.upstream.runtime import stock_runtime, thread_count

_TIMING_SECONDS = 0.15
_MOST_TIMED_RUNS = 30
_TRACING_SECONDS, _MOST_TRACED_RUNS = 1.0, 10
_NUMBER_TYPES = {"int": "int64", "float": "float64", "bool": "bool"}

_programs: dict[int, Mapping[str, Forward]] = {}


def open_program(handle: int, target: Target, binary: Binary, methods: Sequence[str]) -> None:
    target.start()
    if not target.evidence().is_of_the_file:
        raise PtekitError("what went into the vendor's compiler is no longer at hand. Export again.")
    first, *others = methods
    opened = target.open_together(binary, methods) if others else {first: target.open(binary, first)}
    _programs[handle] = {name: _taking_tensors(forward, binary.pte, name) for name, forward in opened.items()}


def _taking_tensors(forward: Forward, pte: bytes, method: str) -> Forward:
    """A plain number, which another exporter's method may take, travels as a tensor of no dimensions."""
    if not (numbers := number_inputs(pte, method)):
        return forward
    call: Callable[[list[Any]], Any] = forward
    return lambda inputs: call([x.item() if index in numbers else x for index, x in enumerate(inputs)])


def number_inputs(pte: bytes, method: str) -> dict[int, Any]:
    """Give the values that they were exported with, by position."""
    with reading("the program"):
        inputs = next(x for x in read_methods(pte, "the program") if x.name == method).inputs
    if any(x.shape is None and x.dtype not in _NUMBER_TYPES for x in inputs):
        raise PtekitError(f"{method} takes something other than tensors and numbers. Export it without that argument.")
    return {index: x.constant for index, x in enumerate(inputs) if x.shape is None}


def open_latest(handle: int, target: Target, ticket: str, methods: Sequence[str]) -> bool:
    """Tell whether the program was still here."""
    if (kept := latest.take(ticket)) is None:
        return False
    binary, stand_in = kept
    if stand_in and not target.evidence().is_of_the_file:
        _programs[handle] = {methods[0]: stand_in}
    else:
        gc.collect()  # The compiler's copies of the weights are held by cycles.
        open_program(handle, target, binary, methods)
    return True


def close_programs(handles: Sequence[int]) -> None:
    for handle in handles:
        _programs.pop(handle, None)


def run(handle: int, method: str, inputs: bytes) -> bytes:
    # Another exporter's program may also return plain numbers.
    outputs = _programs[handle][method](unpack(inputs))
    return pack(torch.as_tensor(output) for output in outputs if output is not None)


def measure(handle: int, method: str, inputs: bytes) -> Latency:
    tensors = unpack(inputs)
    seconds: list[float] = []
    while len(seconds) < _MOST_TIMED_RUNS and sum(seconds) < _TIMING_SECONDS:
        start = time.perf_counter()
        _programs[handle][method](tensors)
        seconds.append(time.perf_counter() - start)
    return Latency(median_ms=round(1e3 * statistics.median_low(seconds), 3), threads=thread_count())


def kernel_names() -> frozenset[str]:
    return frozenset(stock_runtime().operator_registry.operator_names)


def trace(pte: bytes, name: str, inputs: bytes) -> bytes:
    """Give the ETDump of a few calls."""
    program = stock_runtime().load_program(pte, enable_etdump=True, debug_buffer_size=0)
    forward = _taking_tensors(program.load_method(name).execute, pte, name)
    deadline = time.perf_counter() + _TRACING_SECONDS
    for call in range(_MOST_TRACED_RUNS):
        forward(unpack(inputs))
        if call and time.perf_counter() > deadline:
            break
    with tempfile.TemporaryDirectory() as folder:
        program.write_etdump_result_to_file(f"{folder}/dump", f"{folder}/values")
        return Path(folder, "dump").read_bytes()


def describe(
    pte: bytes, method: str, names: Sequence[str]
) -> tuple[list[bytes | None], tuple[TensorSpec, ...], IntegerIo]:
    """Return the bytes of the file's constant methods in `names`, the largest inputs of `method`, and its scales."""
    program = stock_runtime().load_program(pte)
    constants = [
        program.load_method(name).execute([])[0].numpy().tobytes() if name in program.method_names else None
        for name in names
    ]
    forward = program.metadata(method)
    forms = {index: (_NUMBER_TYPES[type(x).__name__], ()) for index, x in number_inputs(pte, method).items()}
    tensors = {index: forward.input_tensor_meta(index) for index in range(forward.num_inputs()) if index not in forms}
    forms |= {index: (x.dtype_name(), x.sizes()) for index, x in tensors.items()}
    inputs = (TensorSpec(name=f"input{i}", dtype=dtype, shape=shape) for i, (dtype, shape) in sorted(forms.items()))
    numbers: dict[str, Any] = {
        name: program.load_method(name).execute([])[0]
        for name in program.method_names
        if method == FORWARD and re.fullmatch(METHOD_PATTERN, name)
    }
    return constants, tuple(inputs), IntegerIo.from_constants(numbers, forward.num_inputs(), forward.num_outputs())
