"""A transformers model, with its own tokenizer, image processor or feature extractor."""

from __future__ import annotations

import copy
import inspect
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch.export import Dim

from ptekit.errors import PtekitError
from ptekit.language.spec import Alphabet
from ptekit.models import Request
from ptekit.models.generating import gets_a_cache, methods_of, writes_text
from ptekit.models.model import Model
from ptekit.preprocess import ProcessorRecipe, TextRecipe
from ptekit.tensors import tensors_in

FIXED_TOKENS = 128
"""The length of the example text, and of every text on a target without dynamic shapes."""
_TOKENS_IF_UNLIMITED = 512
_LONGEST_RECORDING_SECONDS = 30
_FOR_A_CACHE = "To generate text, use a target and precision that docs/language.md lists, and no --shape."
_NO_HUB_CODE: dict[str, Any] = {"trust_remote_code": False}


def load(name: str, request: Request) -> Model | dict[str, Model]:
    config = transformers.AutoConfig.from_pretrained(name, **_NO_HUB_CODE)
    module, missing = _module(name, config, request)
    notes: tuple[str, ...] = ()
    if missing and type(module).__name__.endswith("ForMaskedLM") and _lacks_its_head(module, missing):
        config.architectures = None  # An embedding model often keeps the name of the class that it was made from.
        module, missing = _module(name, config, request)
        notes = ("The checkpoint has no language-model head, so the file gives the encoder's outputs.",)
    if gets_a_cache(module, request):
        if missing:
            raise _lacking(name, missing)
        return _generating(module, name, request)
    if config.is_encoder_decoder and module.can_generate():
        module = module.get_encoder()
        notes = (f"Only the encoder of this encoder-decoder model is in the file. {_FOR_A_CACHE}",)
    elif writes_text(module):
        notes = (f"The file is one pass with no cache. {_FOR_A_CACHE}",)
    elif module.base_model is module and module.main_input_name == "input_ids":
        notes += ("The outputs are the bare encoder's. For a sentence's embedding, pool them as its authors say.",)
    for part in module.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False  # Nothing would read the cache.
    is_classifier = type(module).__name__.endswith(("Classification", "ClassificationWithTeacher", "Segmentation"))
    model = Model(
        module,
        labels=[config.id2label[index] for index in range(config.num_labels)] if is_classifier else None,
        multi_label=getattr(config, "problem_type", None) in ("multi_label_classification", "regression"),
        notes=notes,
    )
    model = _with_preprocessing(model, name, request)
    if missing and (not model.kwargs or _reaches_output(model, missing)):
        raise _lacking(name, missing)
    if not type(module).__name__.endswith("ForCTC"):
        return model
    lack = () if (alphabet := _alphabet(name, config)) else ("No alphabet could be loaded, so the file gives scores.",)
    return replace(model, alphabet=alphabet, notes=(*model.notes, *lack))


def from_module(module: Any, request: Request) -> Model | dict[str, Model]:
    """For a model that the caller has loaded, and given no inputs for. Its tokenizer comes from where it did."""
    if not gets_a_cache(module, request):
        return Model(module)
    if any(x.dtype != torch.float32 for x in module.parameters()):
        module = copy.deepcopy(module).float()  # As when it is loaded by name.
    return _generating(module, module.name_or_path, request)


def _generating(module: Any, name: str, request: Request) -> dict[str, Model]:
    encoder = (
        _with_preprocessing(Model(module.get_encoder()), name, request) if module.config.is_encoder_decoder else None
    )
    return methods_of(module, _tokenizer(name), encoder, request)


def _with_preprocessing(model: Model, name: str, request: Request) -> Model:
    with suppress(OSError):
        if model.module.main_input_name != "input_ids":
            return _with_media(model, name, request)
        if tokenizer := _tokenizer(name):
            return _with_text(model, tokenizer, request)
    return replace(model, notes=(*model.notes, "No tokenizer or processor could be loaded, so it takes tensors."))


def _lacking(name: str, missing: dict[str, torch.Tensor]) -> PtekitError:
    return PtekitError(
        f"{name} has no values for {', '.join(list(missing)[:3])}, which would be random. Pass --weights."
    )


def _tokenizer(name: str) -> Any:
    with suppress(OSError, ValueError, ImportError):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **_NO_HUB_CODE) if name else None
        # Where its files are missing, transformers hands out a tokenizer that knows only the special tokens.
        if hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(set(tokenizer.all_special_tokens)):
            return tokenizer
    return None


def _alphabet(name: str, config: Any) -> Alphabet | None:
    with suppress(OSError, ValueError, TypeError):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **_NO_HUB_CODE)
        if space := getattr(tokenizer, "word_delimiter_token", None):
            letters = (x or "" for x in tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
            read = (" " if x == space else "" if x == tokenizer.pad_token else x for x in letters)
            return Alphabet(letters=tuple(x.lower() if tokenizer.do_lower_case else x for x in read))
    return None


def _module(name: str, config: Any, request: Request) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return the module, and the parameters that its checkpoint lacks."""
    kind = getattr(transformers, (config.architectures or [""])[0], None) or transformers.MODEL_MAPPING[type(config)]
    if not request.pretrained:
        return kind(config).float(), {}
    module, loading = kind.from_pretrained(name, config=config, dtype=torch.float32, output_loading_info=True)
    return module, {key: x for key, x in module.named_parameters() if key in loading["missing_keys"]}


def _lacks_its_head(module: Any, missing: dict[str, torch.Tensor]) -> bool:
    return all(key in missing for key, _ in module.named_parameters() if not key.startswith(module.base_model_prefix))


@torch.no_grad()
def _reaches_output(model: Model, missing: dict[str, torch.Tensor]) -> bool:
    """Checkpoints often leave out parameters that only training uses. NaN in them shows whether that is so."""
    for parameter in missing.values():
        parameter.fill_(torch.nan)
    return any(x.isnan().any() for x in tensors_in(model.module(**model.kwargs)))


def _with_text(model: Model, tokenizer: Any, request: Request) -> Model:
    wanted = {"input_ids", "attention_mask", *tokenizer.model_input_names}
    inputs: Any = [key for key in inspect.signature(model.module.forward).parameters if key in wanted]
    config: Any = model.module.config
    pad_id = next(
        (id_ for id_ in (getattr(config, "pad_token_id", None), tokenizer.pad_token_id) if id_ is not None), 0
    )
    recipe = TextRecipe(tokenizer=tokenizer.backend_tokenizer.to_str(), inputs=inputs, pad_id=pad_id)
    limit = _token_limit(model.module, tokenizer)
    example = recipe.invent(np.random.default_rng(0), (1, min(FIXED_TOKENS, limit)))
    lengths = {key: {1: Dim.DYNAMIC(min=1, max=limit)} for key in inputs} if request.dynamic else None
    return replace(model, kwargs=dict(zip(inputs, example, strict=True)), dynamic_shapes=lengths, preprocess=recipe)


def _token_limit(module: Any, tokenizer: Any) -> int:
    positions = getattr(module.config, "max_position_embeddings", None) or 0
    # RoBERTa and its kin number positions from just past the padding index.
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    limits = [limit for limit in (positions, tokenizer.model_max_length) if 0 < limit < 10**9]
    return int(min(limits, default=_TOKENS_IF_UNLIMITED))


def _with_media(model: Model, name: str, request: Request) -> Model:
    key = str(model.module.main_input_name)
    auto: Any = transformers.AutoImageProcessor if key == "pixel_values" else transformers.AutoFeatureExtractor
    processor = auto.from_pretrained(name, **_NO_HUB_CODE)
    recipe = ProcessorRecipe(
        class_name=type(processor).__name__, config=json.loads(processor.to_json_string()), input_name=key
    )
    example = recipe.example(np.random.default_rng(0))
    lengths = None
    if recipe.medium == "audio" and example.ndim == 2 and request.dynamic:
        rate = processor.sampling_rate
        lengths = {key: {1: Dim.DYNAMIC(min=rate // 4, max=rate * _LONGEST_RECORDING_SECONDS)}}
    return replace(model, kwargs={key: example}, dynamic_shapes=lengths, preprocess=recipe)
