"""ExecuTorch's Python runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any


def stock_runtime() -> Any:
    runtime = import_module("executorch.runtime")
    # Second, always: loaded first, the quantized kernels make XNNPACK several times slower.
    import_module("executorch.kernels.quantized")
    return runtime.Runtime.get()


def load_method(pte: bytes, name: str, data_path: str | None = None) -> Callable[[Sequence[Any]], Sequence[Any]]:
    program = stock_runtime().load_program(pte, data_path=data_path)
    method = program.load_method(name)
    # The program owns the method's memory, so it must live as long.
    return lambda inputs, _owner=program: method.execute(inputs)  # type: ignore[misc]


def thread_count() -> int:
    return int(import_module("executorch.extension.pybindings.portable_lib")._threadpool_get_thread_count())
