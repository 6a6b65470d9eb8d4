"""Modules that only change how another runs: on several GPUs, or compiled."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(module: Any) -> Any:
    if type(module) in _PARALLEL:
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in getattr(module, "_modules", ()) else module


def run_plainly(part: Any) -> None:
    """For a part of a model, whose attributes the caller restores."""
    if isinstance(part, nn.DataParallel):
        part.device_ids = []
    if isinstance(part, nn.Module):
        vars(part).pop("_compiled_call_impl", None)
        if "_orig_mod" in part._modules:
            vars(part)["forward"] = part.get_submodule("_orig_mod").__call__


def without_wrappers(key: str) -> str:
    """Give the key that a wrapped model's weight would have had."""
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))
