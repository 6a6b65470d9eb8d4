"""Turn a PyTorch model into a checked, fast ExecuTorch program."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ptekit.errors import CheckError, PtekitError

if TYPE_CHECKING:
    from ptekit.fleet.build import build
    from ptekit.inspection import inspect
    from ptekit.models.model import Model
    from ptekit.pipeline import export
    from ptekit.plan import Plan
    from ptekit.profiling import profile
    from ptekit.program import Program
    from ptekit.quantize.training import prepare_qat
    from ptekit.recheck import check
    from ptekit.report import Report
    from ptekit.runtime.loaded import load
    from ptekit.targets.base import Target

__version__ = "0.1.0"
__all__ = [
    "CheckError",
    "Model",
    "Plan",
    "Program",
    "PtekitError",
    "Report",
    "Target",
    "build",
    "check",
    "export",
    "inspect",
    "load",
    "prepare_qat",
    "profile",
]

# Importing torch takes seconds, so each name loads when it is first used.
_HOMES = {
    "Model": "ptekit.models.model",
    "Plan": "ptekit.plan",
    "Program": "ptekit.program",
    "Report": "ptekit.report",
    "Target": "ptekit.targets.base",
    "build": "ptekit.fleet.build",
    "check": "ptekit.recheck",
    "export": "ptekit.pipeline",
    "inspect": "ptekit.inspection",
    "profile": "ptekit.profiling",
    "load": "ptekit.runtime.loaded",
    "prepare_qat": "ptekit.quantize.training",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("ptekit.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'ptekit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
