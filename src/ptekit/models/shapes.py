"""Input shapes written as text: `1x3x224x224`, `input_ids=1x1..256`, `1..8x16:int64`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from ptekit.errors import PtekitError, UsageError, did_you_mean
from ptekit.models.model import Model
from ptekit.preprocess import Recipe
from ptekit.signature import Axis, TensorSpec
from ptekit.tensors import children, stand_in, tiled, with_tensors

_SHAPE = re.compile(r"(?:(?P<name>[\w.]+)=)?(?P<sizes>[\d.x,-]+)(?::(?P<dtype>[a-z]\w*))?", re.IGNORECASE)
_SIZE = re.compile(r"(\d+)(?:(?:\.\.|-)(\d+))?")
_MOST_ELEMENTS = 2**31 - 1  # The runtime holds sizes in 32 bits.


def parse_shapes(texts: str | Sequence[str]) -> list[TensorSpec]:
    return [_parse_shape(text) for text in ([texts] if isinstance(texts, str) else texts)]


def _parse_shape(text: str) -> TensorSpec:
    """Read one shape. Its name and dtype are empty where the text has none."""
    match = _SHAPE.fullmatch(re.sub(r"[\s()\[\]]", "", text))
    sizes = [_SIZE.fullmatch(size) for size in re.split("[xX,]", match["sizes"])] if match else [None]
    ranges = [(int(size[1]), int(size[2] or size[1])) for size in sizes if size]
    if not match or len(ranges) < len(sizes) or not all(0 < low <= high for low, high in ranges):
        raise UsageError(f"cannot read the shape {text!r}. Write it as 1x3x224x224, ids=1x1..256 or 1..8x16:int64.")
    if math.prod(high for _, high in ranges) > _MOST_ELEMENTS:
        raise UsageError(f"the shape {text!r} has more than {_MOST_ELEMENTS:,} elements. Make it smaller.")
    shape = tuple(low if low == high else Axis(symbol="", min=low, max=high) for low, high in ranges)
    return TensorSpec(name=match["name"] or "", dtype=(match["dtype"] or "").lower(), shape=shape)


def with_shapes(model: Model, specs: Sequence[TensorSpec]) -> Model:
    """Resize the model's example inputs, or make some up if it has none, and mark the ranges as dynamic."""
    if not specs:
        return model
    rng = np.random.default_rng(0)
    if not model.args and not model.kwargs:
        made = [(spec.name, _made_up(rng, spec)) for spec in specs]
        model = replace(model, args=tuple(x for name, x in made if not name), kwargs={n: x for n, x in made if n})
        model = replace(model, shares_example=False)  # Noise is not worth its bytes.
        specs = sorted(specs, key=lambda spec: bool(spec.name))
    inputs = {name: x for name, x in model.named_leaves().items() if isinstance(x, torch.Tensor)}
    by_name = _assign(specs, inputs)
    tensors = [_resized(x, by_name[name]) if name in by_name else x for name, x in inputs.items()]
    if isinstance(model.preprocess, Recipe):
        tensors = list(model.preprocess.invent(rng, tensors[0].shape))
    args, kwargs = with_tensors((model.args, model.kwargs), tensors)
    return replace(model, args=args, kwargs=kwargs, dynamic_shapes=_dims(model.arguments(), "", by_name))


def _assign(specs: Sequence[TensorSpec], inputs: dict[str, torch.Tensor]) -> dict[str, TensorSpec]:
    if len(specs) > len(inputs):
        raise PtekitError(f"got {len(specs)} shapes, but the model's inputs are {', '.join(inputs)}.")
    given = {spec.name or name: spec for spec, name in zip(specs, inputs, strict=False)}
    for name in given.keys() - inputs.keys():
        raise PtekitError(f"the model has no input named {name}. {did_you_mean(name, inputs)}")
    # A mask follows the ids whose shape it has.
    by_shape = {inputs[name].shape: spec.model_copy(update={"dtype": ""}) for name, spec in given.items()}
    return {name: by_shape[x.shape] for name, x in inputs.items() if x.shape in by_shape} | given


def _made_up(rng: np.random.Generator, spec: TensorSpec) -> torch.Tensor:
    """Take a small size from each range, but not 1 or 2, which are often special."""
    return stand_in(rng, spec.nearest([3] * len(spec.shape)), spec.torch_dtype if spec.dtype else torch.float32)


def _resized(x: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if x.ndim != len(spec.shape):
        raise PtekitError(f"a shape has {len(spec.shape)} axes, but the model's own input is {list(x.shape)}.")
    x = tiled(x, spec.nearest(x.shape))
    return x.to(spec.torch_dtype) if spec.dtype else x


def _dims(value: Any, path: str, specs: dict[str, TensorSpec]) -> Any:
    if path in specs:
        return {index: Dim.DYNAMIC(min=axis.min, max=axis.max) for index, axis in specs[path].axes.items()}
    items = children(value)
    return items and {key: _dims(item, f"{path}.{key}" if path else key, specs) for key, item in items}
