"""Between text and the tokens of a generating program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from ptekit.errors import PtekitError, explained
from ptekit.language.spec import Generation
from ptekit.preprocess.text import parse_tokenizer, whole_text

Messages = Sequence[Mapping[str, str]]


def tokenizer_of(spec: Generation) -> Tokenizer:
    if spec.tokenizer is None:
        raise PtekitError("the model came with no tokenizer. Pass token ids, or export it from a folder that has one.")
    return _parsed(spec.tokenizer)


_parsed = lru_cache(maxsize=2)(parse_tokenizer)


def chat_tokens(spec: Generation, messages: Messages) -> list[int]:
    """transformers renders the template in Jinja's sandbox, since it may come from a stranger's file."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if not spec.chat_template:
        raise PtekitError("the model has no chat template. Pass the prompt as plain text, with no system message.")
    with explained("the model's chat template refuses the messages"):
        ((text,), _) = render_jinja_template(
            [list(messages)], chat_template=spec.chat_template, add_generation_prompt=True, **spec.special_tokens
        )
    return tokenizer_of(spec).encode(whole_text(text), add_special_tokens=False).ids


def text_of(spec: Generation, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
    """Some tokenizers drop a text's first space, so a continuation needs the tokens that it comes `after`."""
    decode = tokenizer_of(spec).decode
    return str(decode([*after, *(x for x in tokens if x not in spec.end_ids)]))[len(decode(list(after))) :]
