"""ExecuTorch's Python runtime."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def stock_runtime() -> Any:
    runtime = import_module("executorch.runtime")
    # Second, always: loaded first, the quantized kernels make XNNPACK several times slower.
    import_module("executorch.kernels.quantized")
    return runtime.Runtime.get()


def thread_count() -> int:
    return int(import_module("executorch.extension.pybindings.portable_lib")._threadpool_get_thread_count())
