"""Call a transformers model so that it traces to the operators of `ptekit.attention`.

transformers lets its caller supply the attention function and the cache, so this needs no code for each architecture.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ptekit.attention import ATTEND, LAST, RECALL, REMEMBER
from ptekit.errors import PtekitError

_NAME = "ptekit"
_CACHED_LAYERS = {"full_attention", "sliding_attention"}


def can_cache(model: Any) -> bool:
    """Tell whether attention is all that looks at earlier tokens, and goes through transformers' interface."""
    layers = set(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ())
    kinds = (getattr(type(part), "forward", None) for part in model.get_decoder().modules())
    uses = any("ALL_ATTENTION_FUNCTIONS" in _names(forward) for forward in set(kinds))
    is_recurrent = getattr(model, "_is_stateful", False)
    return uses and layers <= _CACHED_LAYERS and not is_recurrent


def _names(function: Any) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def next_scores(model: Any, slots: int, tokens: Tensor, positions: Tensor) -> Tensor:
    """Only the first position is read, so the caller may give that alone."""
    step = _Step(positions[:1], slots, tokens.shape[1], model.config.is_encoder_decoder)
    with _attending(model, step), keeping_rows(model, LAST), _fixed_rotation(model):
        if model.config.is_encoder_decoder:
            # The keys and values that are made of this are never used, and so drop out of the graph.
            states = torch.zeros(1, 1, model.get_encoder().config.hidden_size)
            return _decode(model, step, tokens, states)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        given = {"position_ids": step.positions[None]} if takes_positions else {}
        return model(tokens, cache=step, use_cache=True, **given).logits  # type: ignore[no-any-return]


def scores_without_cache(model: Any, tokens: Tensor) -> Tensor:
    with keeping_rows(model, LAST), _fixed_rotation(model):
        return model(tokens, use_cache=False).logits  # type: ignore[no-any-return]


def encode(model: Any, slots: int | None, source: Tensor) -> Tensor:
    """`slots` is the most states that the encoder gives, if that varies."""
    states = model.get_encoder()(source)[0]
    step = _Step(torch.zeros(1, dtype=torch.long), 1, 1, True)
    with _attending(model, step):  # Of this call, only the keys and values of the states stay in the graph.
        _decode(model, step, torch.zeros(1, 1, dtype=torch.long), states)
    return REMEMBER(states, step.of_the_source, slots or states.shape[1])  # type: ignore[no-any-return]


def _decode(model: Any, step: _Step, tokens: Tensor, states: Any) -> Tensor:
    encoded = BaseModelOutput(last_hidden_state=states)
    return model(decoder_input_ids=tokens, encoder_outputs=encoded, cache=step, use_cache=True).logits  # type: ignore[no-any-return]


@contextmanager
def keeping_rows(model: Any, select: Any) -> Iterator[None]:
    """Score only some tokens. Against a large vocabulary, all would take much of the time and the memory."""
    head = model.get_output_embeddings()
    if head is None:
        raise PtekitError(f"{type(model).__name__} has no output layer. Export it as one pass, with --shape.")
    with head.register_forward_pre_hook(lambda _, args: (select(args[0]), *args[1:])):
        yield


@contextmanager
def _fixed_rotation(model: Any) -> Iterator[None]:
    """A dynamic rotary embedding tests the positions, but changes only beyond any context that is allowed."""
    with ExitStack() as stack:
        for part in (x for x in model.modules() if getattr(x, "rope_type", None) == "dynamic"):
            stack.enter_context(patch.object(part, "rope_type", "default"))
        yield


@contextmanager
def _attending(model: Any, step: _Step) -> Iterator[None]:
    """With an implementation that has no mask function, transformers builds no mask."""
    configs = {id(x.config): x.config for x in model.get_decoder().modules() if hasattr(x, "config")}
    with ExitStack() as stack:
        ALL_ATTENTION_FUNCTIONS[_NAME] = step.attend
        stack.callback(ALL_ATTENTION_FUNCTIONS.__delitem__, _NAME)
        for config in configs.values():
            stack.enter_context(patch.dict(vars(config), _attn_implementation_internal=_NAME))
        yield


class _Step(Cache):  # type: ignore[misc]
    """A cache that holds nothing. It tells the model where it is, and hands keys and values on to `attend`."""

    def __init__(self, start: Tensor, slots: int, length: int, has_source: bool) -> None:
        super().__init__(layers=[])
        self._start, self._slots, self._has_source = start, slots, has_source
        self.positions = start + torch.arange(length)
        self.of_the_source: list[Tensor] = []
        self._biases: dict[tuple[Tensor | None, int | None], Tensor] = {}
        self._latest: tuple[Tensor, Tensor] | None = None

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._start[0]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self._has_source:
            return keys, values
        # T5 and its kin size their position bias by what comes back.
        self._latest = keys, values
        whole = keys.new_zeros(1, keys.shape[1], self._slots, keys.shape[3])
        return whole, whole

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        if options.get("s_aux") is not None or key.shape[-1] != value.shape[-1]:
            raise PtekitError("this kind of attention has no cache yet. Export the model as one pass, with --shape.")
        scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
        query, key, value = (x.transpose(1, 2) for x in (query, *(self._latest or (key, value))))
        if self._has_source and not module.is_causal:
            self.of_the_source += [key, value]
            return RECALL(query, len(self.of_the_source) // 2 - 1, scale), None
        window, cap = options.get("sliding_window"), options.get("softcap")
        window = window if window and window < self._slots else None
        relative = options.get("position_bias")
        bias = self._bias(relative, window) if relative is not None or window or cap else None
        return ATTEND(query, key, value, self._start, bias, self._slots, scale, cap), None

    def _bias(self, relative: Tensor | None, window: int | None) -> Tensor:
        """Layers that ask for the same share it."""
        if (kind := (relative, window)) not in self._biases:
            age = (self.positions[:, None] - torch.arange(self._slots))[None]
            is_hidden = (age < 0).logical_or(age >= window) if window else age < 0
            bias = torch.zeros(age.shape) if relative is None else relative[0]
            self._biases[kind] = bias.masked_fill(is_hidden, -math.inf)
        return self._biases[kind]
