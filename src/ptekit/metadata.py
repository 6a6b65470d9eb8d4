"""What travels inside a .pte beside `forward`, as constant methods that return bytes."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version
from typing import Literal

import torch

from ptekit import __version__
from ptekit.capture import Captured
from ptekit.plan import Plan
from ptekit.preprocess import ImageRecipe, Preprocess, ProcessorRecipe, TextRecipe
from ptekit.schema import Schema
from ptekit.signature import Signature
from ptekit.tensors import pack

DESCRIPTION = "ptekit_metadata"
EXAMPLE = "ptekit_example"
METHODS = (DESCRIPTION, EXAMPLE)


class Metadata(Schema):
    version: Literal[1] = 1
    model: str
    made_with: dict[str, str]
    plan: Plan
    signature: Signature
    example_shapes: tuple[tuple[int, ...], ...]
    has_state: bool
    preprocess: Preprocess | None
    labels: tuple[str, ...] | None
    multi_label: bool


def constant_methods(captured: Captured, plan: Plan) -> dict[str, torch.Tensor]:
    model, graph = captured.model, captured.graph
    description = Metadata(
        model=model.name,
        made_with={"ptekit": __version__, **{name: version(name) for name in ("executorch", "torch")}},
        plan=plan,
        signature=captured.signature,
        example_shapes=tuple(tuple(x.shape) for x in graph.example),
        has_state=bool(graph.state),
        preprocess=model.preprocess
        if isinstance(model.preprocess, ImageRecipe | TextRecipe | ProcessorRecipe)
        else None,
        labels=None if model.labels is None else tuple(model.labels),
        multi_label=model.multi_label,
    )
    contents = {DESCRIPTION: description.model_dump_json().encode()}
    # A recipe makes up its own example, and so stands for one at a fraction of the size.
    if model.shares_example and description.preprocess is None:
        contents[EXAMPLE] = pack(graph.example)
    return {name: torch.frombuffer(bytearray(content), dtype=torch.uint8) for name, content in contents.items()}


def read(constants: Mapping[str, bytes], origin: str) -> Metadata | None:
    if DESCRIPTION not in constants:
        return None
    return Metadata.from_json(constants[DESCRIPTION], f"the description inside {origin}")
