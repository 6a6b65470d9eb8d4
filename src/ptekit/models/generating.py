"""A transformers model that writes text, as the methods of a program with a cache."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial
from importlib import import_module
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
_SOURCE_TOKENS = 512
_NO_TOKENIZER = "The model comes with no tokenizer, or none that a tokenizer.json can hold, so it takes and gives ids."
_IGNORED = (
    *("num_beams", "min_new_tokens", "sequence_bias", "guidance_scale", "exponential_decay_length_penalty"),
    *("encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
)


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
    notes: tuple[str, ...] = () if tokenizer else (_NO_TOKENIZER,)
    if ignored := [name for name in _IGNORED if getattr(module.generation_config, name, None) not in (None, 0, 1)]:
        notes += (f"ptekit generate does not apply the model's {', '.join(ignored)}.",)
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
    if name == "input_ids" and not encoder.kwargs:
        most = min(getattr(decoder.module.config, "max_position_embeddings", None) or _SOURCE_TOKENS, _SOURCE_TOKENS)
        ids = torch.arange(8)[None] * (len(encoder.module.get_input_embeddings().weight) // 8)  # type: ignore[operator]
        encoder = replace(encoder, kwargs={name: ids}, dynamic_shapes={name: {1: Dim.DYNAMIC(min=1, max=most)}})
    if name not in encoder.kwargs:
        raise PtekitError("the model comes with no processor for its input. Save one in its folder.")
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
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":  # Beyond this it turns every earlier key anew, which a cache cannot.
        most = rotary.get("original_max_position_embeddings", most)
    if request.context is None:
        usual = DEFAULT_CONTEXT if request.dynamic else FIXED_CONTEXT
        return int(min(usual, most or getattr(tokenizer, "model_max_length", usual)))
    if most and request.context > most:
        raise UsageError(f"--context is {request.context}, but a cache can serve {most} positions. Give at most that.")
    return request.context


def _language_names(known: dict[str, int]) -> dict[str, str]:
    return import_module("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE if known else {}


def _spec(module: Any, tokenizer: Any, context: int, has_cache: bool, is_dynamic: bool) -> Generation:
    settings, vocabulary = module.generation_config, len(module.get_output_embeddings().weight)

    def ids(*values: Any) -> tuple[int, ...]:
        flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
        return tuple(x for x in flat if x is not None and 0 <= x < vocabulary)

    def setting(name: str) -> Any:
        return getattr(settings, name, None)

    start, forced = ids(setting("bos_token_id")), [token for _, token in setting("forced_decoder_ids") or ()]
    languages = {token.strip("<|>"): number for token, number in (setting("lang_to_id") or {}).items()}
    languages |= {name: languages[code] for name, code in _language_names(languages).items() if code in languages}
    language = setting("language") or next((code for code, token in languages.items() if token in forced), None)
    if module.config.is_encoder_decoder:
        first = ids(setting("decoder_start_token_id"), start)[:1]
        tasks = setting("task_to_id") or {}
        task = tasks.get(setting("task")) or next((x for x in tasks.values() if x in forced), tasks.get("transcribe"))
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
        languages=languages,
        language=language and language.strip("<|>"),
        end_ids=ends,
        suppressed=ids(setting("suppress_tokens")),
        suppressed_at_first=ids(setting("begin_suppress_tokens")),
        repetition_penalty=setting("repetition_penalty") or 1.0,
        no_repeat_ngram_size=setting("no_repeat_ngram_size") or 0,
        bad_words=tuple(map(tuple, setting("bad_words_ids") or ())),
        min_length=setting("min_length") or 0,
    )
