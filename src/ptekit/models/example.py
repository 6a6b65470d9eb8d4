"""`example:NAME`: the models that ExecuTorch ships as examples."""

from __future__ import annotations

from contextlib import nullcontext
from importlib import import_module
from typing import Any
from unittest.mock import patch
from urllib.error import URLError

from executorch.examples.models import MODEL_NAME_TO_MODEL
from torchvision.models import WeightsEnum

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
    # torchvision builds a model with new weights where this gives None.
    downloads = nullcontext() if request.pretrained else patch.object(WeightsEnum, "verify", return_value=None)
    with explained(f"cannot build {name}"), downloads:
        try:
            # Not through EagerModelFactory, which imports from the working folder if that is named executorch.
            example = getattr(import_module(f"executorch.examples.models.{module_name}"), class_name)()
            module = example.get_eager_model()
        except ModuleNotFoundError as error:
            raise PtekitError(f"{name} needs the Python module {error.name}. Install its package.") from error
        except URLError as error:
            fix = "Check the network, or pass --weights FILE or --weights random."
            raise PtekitError(f"cannot download the weights of {name}: {error.reason}. {fix}") from error
        kwargs: dict[str, Any] = getattr(example, "get_example_kwarg_inputs", dict)()
        dynamic_shapes = getattr(example, "get_dynamic_shapes", lambda: None)() if request.dynamic else None
        return Model(module, example.get_example_inputs(), kwargs, dynamic_shapes, name=name)
