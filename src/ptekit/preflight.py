"""Settle and refuse what can be, before torch is even imported."""

from __future__ import annotations

from ptekit.errors import PtekitError, UsageError
from ptekit.files import PathLike
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.targets import DEFAULT_TARGET, choose_precision, find_target, require_tools
from ptekit.targets.base import Target


def settle(
    target: str | Target | None,
    precision: str | Precision | None,
    plan: Plan | PathLike | None,
    *,
    has_data: bool,
    has_quantizer: bool = False,
) -> tuple[Target, Precision, Plan | None]:
    if plan is not None and not isinstance(plan, Plan):
        plan = Plan.load(plan)
    target = find_target(target or (plan.target if plan else DEFAULT_TARGET))
    precision = choose_precision(target, precision or (plan.precision if plan else None))
    if plan and (plan.target.lower(), plan.precision) != (str(target).lower(), precision):
        raise UsageError(f"the plan is for {plan.precision} on {plan.target}. Leave out -t and -p, or the plan.")
    if not precision.is_quantized and (has_quantizer or (plan and plan.keep_float)):
        raise UsageError(
            f"a quantizer or a plan's keep_float means nothing in {precision}. Name a quantized precision."
        )
    if precision.needs_calibration and not has_data:
        free = [f"-p {other}" for other in target.precisions() if not other.needs_calibration]
        raise PtekitError(
            f"{precision} is calibrated on data, and none was given.\n"
            "  Pass --data (data= in Python) with a folder of images, a table of sentences or an .npz file.\n"
            "  --data random calibrates on made-up inputs, which is good only for timing."
            + (f"\n  These need no data: {', '.join(free)}." if free else "")
        )
    require_tools(target)
    return target, precision, plan
