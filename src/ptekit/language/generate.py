"""Write text with a loaded program: continue a prompt, answer it, or transcribe a recording."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError, UsageError
from ptekit.language.decoding import FileEngine, Sampling, continuation, opening, require_count
from ptekit.language.prompts import prompt_tokens, sources
from ptekit.language.spec import ENCODE
from ptekit.language.text import text_of
from ptekit.metadata import Metadata
from ptekit.schema import Schema

if TYPE_CHECKING:
    from ptekit.runtime.loaded import LoadedProgram

DEFAULT_NEW_TOKENS = 256
_CHARACTER_TOKENS = 4  # The most that one can span.

Stop = Literal["end", "max_new_tokens", "context"]


class Generated(Schema):
    text: str
    tokens: tuple[int, ...] = ()
    """The new ones, with the end token if it came."""
    prompt_tokens: int = 0
    stop: Stop = "end"
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None

    def __str__(self) -> str:
        return self.text


def writes_text(about: Metadata | None) -> bool:
    return bool(about and (about.generation or about.alphabet))


def generate(
    program: LoadedProgram,
    prompt: Any,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    system: str | None = None,
    chat: bool = True,
    language: str | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Generated:
    """`on_text` gets the text piece by piece, as it is written. docs/language.md describes the rest."""
    sampling = Sampling(float(bool(top_k or top_p)) if temperature is None else temperature, top_k, top_p, seed)
    require_count("--max-new-tokens", max_new_tokens)
    on_text = on_text or (lambda text: None)
    about = program.method(FORWARD).metadata if FORWARD in program.method_names else None
    if about is None or not writes_text(about):
        raise PtekitError(
            "this program does not write text, or does not say how. Use 'ptekit run', or export a language or speech "
            "model with no --shape and no --bare."
        )
    spec = about.generation
    if language is not None and not (spec and spec.languages):
        raise UsageError("--language is for a speech model that knows several. Leave it out.")
    if system is not None and (spec is None or spec.has_encoder):
        raise UsageError("--system is for a causal model with a chat template. Leave it out.")
    if spec is None:
        assert about.alphabet is not None
        method = program.method(FORWARD)
        parts = (about.alphabet.read(method.run(x)[0][0].argmax(-1).tolist()) for x in sources(method, prompt, None))
        on_text(text := " ".join(filter(None, parts)))
        return Generated(text=text)
    engine = FileEngine(spec, lambda inputs, name: program.method(name).run(inputs))
    for name in program.method_names:
        program.method(name).open()  # Loading is no part of the speeds.
    writer = _Writer(engine, sampling, on_text)
    if spec.has_encoder:
        for (source,) in sources(program.method(ENCODE), prompt, spec):
            writer.write(opening(engine, source, language), max_new_tokens)
    else:
        tokens, is_chat = prompt_tokens(spec, prompt, system, chat)
        writer.after = [] if is_chat else tokens[-_CHARACTER_TOKENS:]
        writer.write(tokens, max_new_tokens or DEFAULT_NEW_TOKENS)
    return writer.result()


class _Writer:
    """Writes one answer, or one for each window of a long recording."""

    def __init__(self, engine: FileEngine, sampling: Sampling, on_text: Callable[[str], object]) -> None:
        self._engine, self._sampling, self._on_text = engine, sampling, on_text
        self._tokens: list[int] = []
        self.after: list[int] = []
        self._shown, self._prompt_tokens = "", 0
        self._stop: Stop = "end"
        self._prefills: list[float] = []
        self._steps: list[float] = []

    def write(self, prompt: list[int], most: int | None) -> None:
        spec, before, start = self._engine.spec, len(self._tokens), time.perf_counter()
        self._prompt_tokens += len(prompt)
        for token in islice(continuation(self._engine, prompt, self._sampling), most and min(most, spec.context)):
            (self._steps if len(self._tokens) > before else self._prefills).append(time.perf_counter() - start)
            self._tokens.append(token)
            self._show(self._text().rstrip("\N{REPLACEMENT CHARACTER}"))  # The rest of a character may follow.
            start = time.perf_counter()
        if self._tokens[-1] not in spec.end_ids:
            self._stop = "max_new_tokens" if len(self._tokens) - before == most else "context"

    def result(self) -> Generated:
        self._show(text := self._text())
        is_prefill = not self._engine.spec.has_encoder
        return Generated(
            text=text,
            tokens=tuple(self._tokens),
            prompt_tokens=self._prompt_tokens,
            stop=self._stop,
            prefill_tokens_per_second=round(self._prompt_tokens / sum(self._prefills), 1) if is_prefill else None,
            decode_tokens_per_second=round(len(self._steps) / sum(self._steps), 1) if self._steps else None,
        )

    def _text(self) -> str:
        spec = self._engine.spec
        text = text_of(spec, self._tokens, self.after) if spec.tokenizer else " ".join(map(str, self._tokens))
        return text.lstrip() if spec.has_encoder else text

    def _show(self, text: str) -> None:
        if len(text) > len(self._shown):
            self._on_text(text[len(self._shown) :])
            self._shown = text
