"""`example:NAME`: the models that ExecuTorch ships as examples."""

from __future__ import annotations

from importlib import import_module
from typing import Any
from urllib.error import URLError

from executorch.examples.models import MODEL_NAME_TO_MODEL

from ptekit.errors import PtekitError, did_you_mean, explained
from ptekit.models import Request
from ptekit.models.model import Model


def names() -> list[str]:
    return [f"example:{name}" for name in MODEL_NAME_TO_MODEL]


def load(name: str, request: Request) -> Model:
    key = name.removeprefix("example:").lower()
    if key not in MODEL_NAME_TO_MODEL:
        raise PtekitError(f"unknown model {name!r}. {did_you_mean(name, names())}")
    module_name, class_name = MODEL_NAME_TO_MODEL[key]
    with explained(f"cannot build {name}"):
        try:
            # Not through EagerModelFactory, which imports from the working folder if that is named executorch.
            example = getattr(import_module(f"executorch.examples.models.{module_name}"), class_name)()
            module = example.get_eager_model()
        except ModuleNotFoundError as error:
            raise PtekitError(f"{name} needs the Python module {error.name}. Install its package.") from error
        except URLError as error:
            raise PtekitError(f"cannot download the weights of {name}: {error.reason}. Check the network.") from error
        kwargs: dict[str, Any] = getattr(example, "get_example_kwarg_inputs", dict)()
        dynamic_shapes = getattr(example, "get_dynamic_shapes", lambda: None)() if request.dynamic else None
        return Model(module, example.get_example_inputs(), kwargs, dynamic_shapes, name=name)
