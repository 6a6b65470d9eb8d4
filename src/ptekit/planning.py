"""Make an export's first plan, or hold a given one against the model."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ptekit.binary import FORWARD
from ptekit.capture import Captured
from ptekit.capture.names import fingerprint
from ptekit.errors import PtekitError, UsageError
from ptekit.models import language_of
from ptekit.plan import Plan
from ptekit.precision import Precision
from ptekit.rewrites.half import has_narrow_weights, narrowing_in
from ptekit.targets.base import Target


def plan_for(methods: Mapping[str, Captured], target: Target, precision: Precision | None, given: Plan | None) -> Plan:
    _require_joinable(methods, target)
    dynamic = [str(spec) for captured in methods.values() for spec in captured.signature.inputs if spec.axes]
    if dynamic and not target.has_dynamic_shapes:
        raise PtekitError(f"{target} needs fixed shapes, but {dynamic[0]} is dynamic. Export a file for each size.")
    existing = next(iter(methods.values())).precision
    precision = _precision_for(existing, target, precision)
    for captured in methods.values() if precision is not Precision.FP32 else ():
        _require_narrowable(captured, precision)
    own = fingerprint(*(methods[name].graph.module.graph for name in sorted(methods)))
    if given is not None and given.fingerprint != own:
        raise PtekitError("the plan was made for another graph: the model or its shapes changed. Export without it.")
    rewrites = tuple(target.rewrites(precision))
    if any(has_narrow_weights(captured.graph.module) for captured in methods.values()):
        rewrites = ("to_float32", *rewrites)
    if existing:
        # Any other rewrite could come between a quantized operation and its conversions.
        rewrites = () if target.folds_quantize else ("unfold_weights",)
    if given and (listed := narrowing_in(given.rewrites)) != (needed := narrowing_in(rewrites)):
        fix = f"End them with {needed[0]}" if needed else f"Take out {listed[0]}"
        raise PtekitError(f"the plan's rewrites do not give its precision, {precision}. {fix}, or export without it.")
    if given and given.widen and not target.widening(precision):
        raise PtekitError(f"{target} has no wider type than {precision}. Move the plan's widen into its keep_float.")
    language = language_of(captured.model for captured in methods.values())
    plan = given or Plan(target=str(target), precision=precision, fingerprint=own, rewrites=rewrites)
    return plan.model_copy(update={"context": language.spec.context if language else None})


def require_meaningful(plan: Plan, methods: Mapping[str, Captured], *, has_quantizer: bool, quantized_io: bool) -> None:
    if quantized_io and list(methods) != [FORWARD]:
        raise UsageError("--quantized-io is for a program whose one method is forward. Leave it out.")
    if has_quantizer or plan.keep_float or plan.widen:
        if any(captured.precision for captured in methods.values()):
            raise UsageError(
                "the model is already quantized. Leave out the quantizer and the plan's widen and keep_float."
            )
        if not plan.precision.is_quantized:
            raise UsageError(
                f"a quantizer, widen or keep_float means nothing in {plan.precision}. Name a quantized precision."
            )
    if quantized_io and not plan.precision.needs_calibration:
        raise UsageError(f"--quantized-io needs fixed ranges, and {plan.precision} has none. Use one such as -p int8.")


def _require_narrowable(captured: Captured, precision: Precision) -> None:
    weights = [x for x in captured.graph.module.parameters() if x.ndim > 1 and x.is_floating_point()]
    if weights and all(x.dtype == torch.float64 for x in weights):
        raise PtekitError(f"{precision} starts from float32, and the weights are float64. Export model.float().")
    if precision.is_quantized and any(x.numel() and x.amax().isnan() for x in weights):
        raise PtekitError("the model's weights hold NaN, as after training that diverged. Load another checkpoint.")


def _require_joinable(methods: Mapping[str, Captured], target: Target) -> None:
    if list(methods) != [FORWARD] and not target.has_methods:
        raise PtekitError(f"a program for {target} has one method, forward. Export a file for each method.")
    if len({captured.precision for captured in methods.values()}) > 1:
        raise PtekitError("the methods are not all quantized alike. Export the float model, or a file for each.")
    stateful = [name for name, captured in methods.items() if captured.graph.state]
    if len(methods) > 1 and stateful and not target.shares_state:
        raise PtekitError(
            f"the method {stateful[0]} updates a buffer, and on {target} methods cannot share state.\n"
            "  Pass that state as an input and return it, or export the method alone."
        )


def _precision_for(existing: Precision | None, target: Target, named: Precision | None) -> Precision:
    if existing is None:
        return named or target.most_exact
    if named not in (None, existing):
        raise PtekitError(f"the model is already quantized to {existing}, not {named}. Leave out -p.")
    # With no delegate, the conversions are operators like any other.
    if existing not in target.precisions() and target.is_accelerator:
        raise PtekitError(
            f"the model is already quantized to {existing}, which {target} does not offer. Export the float model."
        )
    return existing
