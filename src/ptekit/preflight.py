"""Settle and refuse what can be, before torch is even imported."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace

from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.targets import DEFAULT_TARGET, choose_precision, find_target, require_sdk, require_tools, target_kinds
from ptekit.targets.base import Target
from ptekit.worker.interpreter import require_compiler


def settle(
    target: str | Target | None,
    precision: str | Precision | None,
    plan: Plan | PathLike | None,
    *,
    sdk_python: PathLike | None = None,
    dry_run: bool = False,
) -> tuple[Target, Precision | None, Plan | None]:
    """The precision stays None if none was named, or auto, since a quantized model brings its own."""
    if plan is not None and not isinstance(plan, Plan):
        plan = Plan.load(plan)
    target = _with_sdk_python(find_target(target or (plan.target if plan else DEFAULT_TARGET)), sdk_python)
    named = (None if means_auto(precision) else precision) or (plan.precision if plan else None)
    precision = choose_precision(target, named) if named else None
    if plan and (plan.target.lower(), plan.precision) != (str(target).lower(), precision):
        raise UsageError(f"the plan is for {plan.precision} on {plan.target}. Leave out -t and -p, or the plan.")
    # Whoever names an interpreter means it to be used, in a dry run too.
    if not dry_run or sdk_python:
        require_sdk(target)
    require_tools(target)
    return target, precision, plan


def means_auto(precision: str | Precision | None) -> bool:
    return str(precision).strip().lower() == "auto"


def require_data(target: Target, precision: Precision, *, has_data: bool) -> None:
    if precision.needs_calibration and not has_data:
        free = [f"-p {other}" for other in target.precisions() if not other.needs_calibration]
        raise PtekitError(
            f"{precision} is calibrated on data, and none was given.\n"
            "  Pass --data (data= in Python) with a folder of images, a table of sentences or an .npz file.\n"
            "  --data random calibrates on made-up inputs, which is good only for timing."
            + (f"\n  These need no data: {', '.join(free)}." if free else "")
        )


def source_of(name: str) -> str:
    """Name the module in `ptekit.models` that loads this model."""
    if name.startswith("torchvision:"):
        return "torchvision"
    if name.startswith("example:"):
        return "example"
    if name.endswith(".py") or ".py:" in name:
        return "factory"
    return "exported" if name.lower().endswith(".pt2") else "hub"


def require_data_early(model: object, target: Target, precision: Precision | None, *, has_data: bool) -> None:
    """Refuse before loading, unless the model may turn out to be quantized already."""
    if isinstance(model, str | os.PathLike) and source_of(os.fspath(model)) not in ("factory", "exported"):
        require_data(target, precision or target.most_exact, has_data=has_data)


def _with_sdk_python(target: Target, python: PathLike | None) -> Target:
    if python is None:
        return target
    if not target.takes_sdk_python:
        takers = ", ".join(name for name, kind in target_kinds().items() if kind.takes_sdk_python)
        raise UsageError(f"--sdk-python is for {takers}. {target} runs in this interpreter, so leave it out.")
    path = os.path.expanduser(python)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if found is None:
        raise PtekitError(f"--sdk-python {python} is not a program. Name an interpreter, such as sdk-venv/bin/python.")
    # Not resolved: a virtual environment's interpreter is a link, and would lose its packages.
    require_compiler(found := os.path.abspath(found))
    return replace(target, sdk_python=found)
