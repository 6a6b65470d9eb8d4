"""Read a prompt, in any of the forms that people pass, into tokens or an encoder's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ptekit.errors import PtekitError, UsageError, explained
from ptekit.language.spec import Generation
from ptekit.language.text import chat_tokens, tokenizer_of
from ptekit.preprocess import ProcessorRecipe
from ptekit.preprocess.text import whole_text
from ptekit.runtime.method import LoadedMethod
from ptekit.tensors import Tensors


def prompt_tokens(spec: Generation, prompt: Any, system: str | None, chat: bool) -> tuple[list[int], bool]:
    """Also tell whether the chat template made them."""
    if isinstance(prompt, str) and chat and (spec.chat_template or system is not None):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(x, Mapping) for x in prompt):
        return chat_tokens(spec, [*([] if system is None else [{"role": "system", "content": system}]), *prompt]), True
    if system is not None:
        raise UsageError("--system goes into a chat template, which this prompt does not use. Leave it out.")
    if not isinstance(prompt, str):
        return _ids(prompt, spec), False
    if not (tokens := tokenizer_of(spec).encode(whole_text(prompt)).ids or list(spec.start_ids)):
        raise PtekitError("the prompt is empty, and the model has no token to start from. Give some text.")
    return tokens, False


def sources(method: LoadedMethod, prompt: Any, spec: Generation | None) -> Iterator[Tensors]:
    """A long recording gives several."""
    recipe, own = method.metadata.preprocess if method.metadata else None, method.inputs[0]
    if spec and not own.torch_dtype.is_floating_point and not isinstance(prompt, str):
        yield method.conform([torch.tensor([_ids(prompt, spec)])])
    elif isinstance(prompt, torch.Tensor) and prompt.ndim == len(own.shape):
        yield method.conform([prompt])
    elif recipe is None:
        raise PtekitError(f"the model came with no tokenizer or processor that a file can hold. Pass {own}.")
    elif isinstance(recipe, ProcessorRecipe) and recipe.medium == "audio":
        yield from (recipe.prepare(part, own) for part in recipe.windows(prompt, own))
    else:
        yield recipe.prepare(prompt, own)


def _ids(prompt: Any, spec: Generation) -> list[int]:
    forms = f"A prompt is a text, or one row of token ids below {spec.vocabulary}, or for a chat a list of messages."
    with explained("cannot read the prompt", forms):
        ids = torch.atleast_2d(torch.as_tensor(prompt))
    is_one_row = ids.shape[:-1] == (1,) and ids.numel() and not ids.is_floating_point()
    if not is_one_row or not ((ids >= 0) & (ids < spec.vocabulary)).all():
        raise PtekitError(f"cannot read the prompt. {forms}")
    return list(ids[0].tolist())
