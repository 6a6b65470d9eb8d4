"""A transformers model that writes text, as the methods of a program with a cache."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export import Dim

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError, UsageError
from ptekit.language import stepping
from ptekit.language.eager import LanguageModel
from ptekit.language.spec import ENCODE, Generation
from ptekit.models import Request
from ptekit.models.model import Model
from ptekit.preprocess import TextRecipe

DEFAULT_CONTEXT = 2048
FIXED_CONTEXT = 128
"""The default without dynamic shapes, where every step pays for all of it."""
_EXAMPLE_TOKENS = 3


def writes_text(module: Any) -> bool:
    return bool(module.can_generate()) and (module.config.is_encoder_decoder or module.main_input_name == "input_ids")


def gets_a_cache(module: Any, request: Request) -> bool:
    """With fixed shapes the cache is plain state, which an encoder could not share."""
    return request.generates and writes_text(module) and (request.dynamic or not module.config.is_encoder_decoder)


def methods_of(module: Any, tokenizer: Any, encoder: Model | None, request: Request) -> dict[str, Model]:
    """`encoder` has the example and the preprocessing of an encoder-decoder model's source."""
    has_cache = stepping.can_cache(module)
    if not has_cache and (encoder or not request.dynamic):
        raise PtekitError(
            f"{type(module).__name__} does not use transformers' attention interface, so it can have no cache.\n"
            "  Export it as one pass, by giving its input's --shape."
        )
    spec = _spec(module, tokenizer, _context(module, tokenizer, request), has_cache, request.dynamic)
    # A shallow copy takes the methods, so that paths and weights' names stay the model's own.
    carrier, language = copy.copy(module), LanguageModel(module, spec)
    length = min(_EXAMPLE_TOKENS, spec.longest_call)
    inputs = {"tokens": torch.zeros(1, length, dtype=torch.long), "positions": torch.arange(length)}
    sizes = {
        "tokens": {1: Dim.DYNAMIC(min=1, max=spec.context)},
        "positions": {0: Dim.DYNAMIC(min=1, max=spec.context)},
    }
    notes: tuple[str, ...] = () if tokenizer else ("The model comes with no tokenizer, so it takes and gives ids.",)
    carrier.next_scores = partial(stepping.next_scores, carrier, spec.context)
    if not has_cache:
        carrier.next_scores = partial(stepping.scores_without_cache, carrier)
        del inputs["positions"], sizes["positions"]
        notes += ("This architecture can have no cache, so each step reads all the tokens again.",)
    decoder = Model(
        carrier,
        kwargs=inputs,
        dynamic_shapes=sizes if request.dynamic else None,
        method="next_scores",
        shares_example=False,
        language=language,
        notes=notes,
    )
    return {FORWARD: decoder} | ({ENCODE: _encoding(decoder, encoder)} if encoder else {})


def _encoding(decoder: Model, encoder: Model) -> Model:
    """One source is read at a time, so it needs no mask."""
    name = str(decoder.module.main_input_name)
    if name not in encoder.kwargs:
        raise PtekitError("the model comes with no tokenizer or processor for its input. Save them in its folder.")
    axes, recipe = (encoder.dynamic_shapes or {}).get(name), encoder.preprocess
    carrier: Any = decoder.module
    carrier.encode_source = partial(stepping.encode, carrier, axes and axes[1].max)
    return replace(
        decoder,
        method="encode_source",
        kwargs={"source": encoder.kwargs[name]},
        dynamic_shapes=axes and {"source": axes},
        preprocess=recipe.model_copy(update={"inputs": (name,)}) if isinstance(recipe, TextRecipe) else recipe,
    )


def _context(module: Any, tokenizer: Any, request: Request) -> int:
    config = module.config.get_text_config(decoder=True)
    stated = (getattr(config, key, None) for key in ("max_target_positions", "max_position_embeddings", "max_seq_len"))
    most: int | None = next(filter(None, stated), None)
    if request.context is None:
        usual = DEFAULT_CONTEXT if request.dynamic else FIXED_CONTEXT
        return int(min(usual, most or getattr(tokenizer, "model_max_length", usual)))
    if most and request.context > most:
        raise UsageError(f"--context is {request.context}, but the model has {most} positions. Give at most that.")
    return request.context


def _spec(module: Any, tokenizer: Any, context: int, has_cache: bool, is_dynamic: bool) -> Generation:
    settings, vocabulary = module.generation_config, len(module.get_output_embeddings().weight)

    def ids(*values: Any) -> tuple[int, ...]:
        flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
        return tuple(x for x in flat if x is not None and 0 <= x < vocabulary)

    def setting(name: str) -> Any:
        return getattr(settings, name, None)

    start = ids(setting("bos_token_id"))
    if module.config.is_encoder_decoder:
        first = ids(setting("decoder_start_token_id"), start)[:1]
        task = (setting("task_to_id") or {}).get("transcribe")
        start = ids(first, setting("forced_bos_token_id"), task, setting("no_timestamps_token_id"))
        if not first:
            raise PtekitError("the model names no token for its answers to start with. Set decoder_start_token_id.")
    ends = ids(setting("eos_token_id")) or ids(getattr(tokenizer, "eos_token_id", None))
    templates = getattr(tokenizer, "chat_template", None)
    special = getattr(tokenizer, "special_tokens_map", {})
    return Generation(
        context=context,
        longest_call=context if is_dynamic else 1,
        has_cache=has_cache,
        has_encoder=module.config.is_encoder_decoder,
        vocabulary=vocabulary,
        tokenizer=tokenizer and tokenizer.backend_tokenizer.to_str(),
        chat_template=templates.get("default") if isinstance(templates, dict) else templates,
        special_tokens={name: token for name, token in special.items() if isinstance(token, str)},
        start_ids=start,
        languages={token.strip("<|>"): number for token, number in (setting("lang_to_id") or {}).items()},
        end_ids=ends,
        suppressed=ids(setting("suppress_tokens")),
        suppressed_at_first=ids(setting("begin_suppress_tokens")),
        repetition_penalty=setting("repetition_penalty") or 1.0,
        no_repeat_ngram_size=setting("no_repeat_ngram_size") or 0,
        min_length=setting("min_length") or 0,
    )
