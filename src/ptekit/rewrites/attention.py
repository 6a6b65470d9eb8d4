"""Attention as matmul, softmax, matmul, which a CPU delegate takes whole.

The stock decomposition guards its softmax against fully masked rows. That guard looks at every score, in every layer,
on slow kernels outside the delegate. Here the mask alone is examined, and layers that share a mask share that work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.rewrites.editing import constant_value, replace_with, value_of
from ptekit.upstream.torch_internals import named_arguments

aten = torch.ops.aten

# Heads are taken in groups whose scores fit in a core's own cache, which is about 1 MB on recent phones and servers.
SCORES_PER_GROUP = 1 << 18
MOST_GROUPS = 16
# A key that scores this far below the others gets no weight, and the scores keep most of their quantized range.
FINITE_MASK = -64.0
# The widths of a head for which the fused kernel's tiles are valid.
FUSED_WIDTHS = range(16, 257)


def plain_attention(module: fx.GraphModule) -> None:
    _replace_attention(module, _mix_in_groups, -math.inf)


def bounded_attention(module: fx.GraphModule) -> None:
    """For NPUs that quantize the masked scores, and so cannot take an infinite mask."""
    _replace_attention(module, _mix, FINITE_MASK)


def batched_attention(module: fx.GraphModule) -> None:
    """For GPUs, which want all heads in one launch."""
    _replace_attention(module, _mix, -math.inf)


def fused_attention(module: fx.GraphModule) -> None:
    """Leave whole what ExecuTorch's fused GPU kernel can take, with the mask in the one shape that it accepts."""
    _replace_attention(module, _mix, -math.inf, unless=_is_fusable)
    for node in filter(_is_fusable, _attentions(module)):
        own = named_arguments(node)
        mask = _unexpanded(own["attn_mask"])
        hides_nothing = (known := constant_value(module, mask)) is not None and bool(known.all())
        replace_with(node, _with_full_mask, own | {"attn_mask": None if hides_nothing else mask})


def _attentions(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default))


def _is_fusable(node: fx.Node) -> bool:
    own = named_arguments(node)
    own = value_of(own | {"attn_mask": _unexpanded(own["attn_mask"])})
    query, key, value, mask = (own[name] for name in ("query", "key", "value", "attn_mask"))
    if not query.ndim == key.ndim == value.ndim == 4 or own["dropout_p"] or own["scale"] == 0:
        return False
    if mask is not None and (mask.dtype != torch.bool or own["is_causal"]):
        return False
    pairs = [(query.shape[0], key.shape[0]), *zip(key.shape, value.shape, strict=True)]
    pairs += [] if own["enable_gqa"] else [(query.shape[1], key.shape[1])]
    pairs += [(query.shape[2], key.shape[2])] if own["is_causal"] else []
    pairs += [(mask.shape[-3], 1)] if mask is not None and mask.ndim > 2 else []
    width = query.shape[-1]
    return isinstance(width, int) and width in FUSED_WIDTHS and all(statically_known_true(a == b) for a, b in pairs)


def _with_full_mask(query: Tensor, key: Tensor, attn_mask: Tensor | None, **others: Any) -> Tensor:
    if attn_mask is not None:
        attn_mask = attn_mask.expand(query.shape[0], 1, query.shape[2], key.shape[2])
    return torch.nn.functional.scaled_dot_product_attention(query, key, attn_mask=attn_mask, **others)


def _replace_attention(
    module: fx.GraphModule,
    mix: Callable[..., Tensor],
    masked: float,
    unless: Callable[[fx.Node], bool] = lambda node: False,
) -> None:
    for node in filterfalse(unless, _attentions(module)):
        arguments = named_arguments(node)
        query, key, value = value_of([arguments[name] for name in ("query", "key", "value")])
        has_fixed_width = isinstance(query.shape[-1], int)
        if arguments.pop("dropout_p") == 0 and has_fixed_width and query.ndim == key.ndim == value.ndim:
            arguments["attn_mask"] = _unexpanded(arguments["attn_mask"])
            replace_with(node, _attention, arguments | {"mix": mix, "masked": masked})


def _unexpanded(mask: fx.Node | None) -> Any:
    """Broadcasting does for free what `expand` does by copying."""
    while mask is not None and mask.target is aten.expand.default:
        mask = mask.all_input_nodes[0]
    return mask


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    mix: Callable[..., Tensor],
    masked: float,
) -> Tensor:
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    length, key_length = query.shape[-2], key.shape[-2]
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    bias, has_keys = _bias(attn_mask, is_causal, length, key_length, query.dtype, masked)
    query, key, value = (
        _stack_heads(x, batch) for x in (query if scale == 1 else query * scale, key.transpose(-1, -2), value)
    )
    if bias is not None:
        is_shared = all(statically_known_true(size == 1) for size in bias.shape[:-2])
        bias = bias.reshape(1, *bias.shape[-2:]) if is_shared else _stack_heads(bias, batch)
    mixed = mix(query, key, value, bias).reshape(*batch, length, value.shape[-1])
    return mixed if has_keys is None else mixed * has_keys


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    if statically_known_true(x.shape[-3] == heads):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def _stack_heads(x: Tensor, batch: Sequence[int]) -> Tensor:
    return x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:])


def _bias(
    mask: Tensor | None, is_causal: bool, length: int, key_length: int, dtype: torch.dtype, masked: float
) -> tuple[Tensor | None, Tensor | None]:
    """Return what to add to the scores, and a factor that is zero for rows with no key left, as in eager."""
    if is_causal:
        causal = torch.arange(length).unsqueeze(1) >= torch.arange(key_length)
        if mask is None:
            return _additive(causal, dtype, masked), None
        mask = mask & causal if mask.dtype == torch.bool else mask + _additive(causal, dtype, -math.inf)
    if mask is None:
        return None, None
    mask = mask.reshape(1, mask.numel()) if mask.ndim < 2 else mask
    has_keys = (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)
    # An empty row is opened up, so that its softmax is finite, and is zeroed afterwards.
    if mask.dtype == torch.bool:
        return _additive(mask.logical_or(has_keys.logical_not()), dtype, masked), has_keys.to(dtype)
    bias = mask.masked_fill(has_keys.logical_not(), 0).to(dtype)
    if masked > -math.inf:
        bias = (bias - bias.amax(-1, keepdim=True)).clamp(min=masked)  # Softmax sees only differences within a row.
    return bias, has_keys.to(dtype)


def _additive(allowed: Tensor, dtype: torch.dtype, masked: float) -> Tensor:
    return torch.where(allowed, torch.full((), 0.0, dtype=dtype), torch.full((), masked, dtype=dtype))


def _mix_in_groups(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    heads, scores_per_head = query.shape[0], query.shape[1] * key.shape[2]
    if not isinstance(heads, int) or not isinstance(scores_per_head, int):
        return _mix(query, key, value, bias)
    # Equal groups, and few enough that a large batch does not make a large graph.
    step = math.ceil(heads / min(heads, MOST_GROUPS, math.ceil(heads * scores_per_head / SCORES_PER_GROUP) or 1))
    if step == heads:
        return _mix(query, key, value, bias)
    groups = [slice(start, min(start + step, heads)) for start in range(0, heads, step)]
    return torch.cat(
        [_mix(query[g], key[g], value[g], bias if bias is None or len(bias) == 1 else bias[g]) for g in groups]
    )


def _mix(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    scores = torch.bmm(query, key)
    return torch.bmm((scores if bias is None else scores + bias).softmax(-1), value)
