"""A Hugging Face id or folder, for timm or transformers."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import CacheNotFound

from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.models import Request
from ptekit.models.methods import as_methods
from ptekit.models.model import Model


def load(name: str, request: Request) -> Model | dict[str, Model]:
    folder = Path(name).expanduser()
    if folder.is_file():
        raise PtekitError(
            f"{name} is not a model that can be built. Use file.py:factory, and --weights for a checkpoint."
        )
    config_file = folder / "config.json" if folder.is_dir() else _download_config(name)
    with explained(f"cannot read the config.json of {name}", "Name a model saved by transformers or timm."):
        config = json.loads(config_file.read_bytes())
        library = "timm" if "architecture" in config and "pretrained_cfg" in config else "transformers"
    with explained(f"cannot load {name} with {library}"):
        model = import_module(f"ptekit.models.{library}").load(str(folder) if folder.is_dir() else name, request)
    # The name travels inside the file, where the user's folders do not belong.
    name = folder.resolve().name if folder.is_dir() else name
    return as_methods(model, name) if isinstance(model, dict) else replace(model, name=name)


def _download_config(name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:
        raise PtekitError(
            f"unknown model {name!r}: it is no folder here, and Hugging Face did not serve it "
            f"({type(error).__name__}).\n  {_nearest(name)}\n"
            "  A model is a Hugging Face id or folder, torchvision:NAME, example:NAME, file.py:factory or a .pt2 file."
        ) from error


def _nearest(name: str) -> str:
    """Search the names that are known with no network: the libraries' own lists, and earlier downloads."""
    import timm

    from ptekit.models import example, torchvision

    known = [*example.names(), *torchvision.names(), *(f"timm/{model}" for model in timm.list_pretrained())]
    with suppress(CacheNotFound):
        known += [repo.repo_id for repo in huggingface_hub.scan_cache_dir().repos if repo.repo_type == "model"]
    same_model = [other for other in known if re.split("[/:]", other)[-1].startswith(re.split("[/:]", name)[-1])]
    return did_you_mean(name, same_model or known)
