"""What travels inside a .pte beside each method, as constant methods that return bytes."""

from __future__ import annotations

from importlib.metadata import version
from typing import TYPE_CHECKING, Literal

import torch

from ptekit import __version__
from ptekit.binary import FORWARD, constant_names
from ptekit.language.spec import Alphabet, Generation
from ptekit.plan import Plan
from ptekit.preprocess import ImageRecipe, Preprocess, ProcessorRecipe, TextRecipe
from ptekit.schema import Schema
from ptekit.signature import Signature
from ptekit.tensors import pack

if TYPE_CHECKING:  # Running a file needs none of the tracer, which takes seconds to import.
    from ptekit.capture import Captured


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
    generation: Generation | None = None
    alphabet: Alphabet | None = None


def constant_methods(method: str, captured: Captured, plan: Plan) -> dict[str, torch.Tensor]:
    model, graph = captured.model, captured.graph
    description = Metadata(
        model=model.name,
        made_with={"ptekit": __version__, **{name: version(name) for name in ("executorch", "torch")}},
        plan=plan,
        signature=captured.signature,
        example_shapes=tuple(tuple(x.shape) for x in graph.example),
        has_state=bool(graph.state or model.language),
        preprocess=model.preprocess
        if isinstance(model.preprocess, ImageRecipe | TextRecipe | ProcessorRecipe)
        else None,
        labels=None if model.labels is None else tuple(model.labels),
        multi_label=model.multi_label,
        generation=model.language.spec if model.language and method == FORWARD else None,
        alphabet=model.alphabet,
    )
    description_name, example_name = constant_names(method)
    contents = {description_name: description.model_dump_json().encode()}
    # A recipe makes up its own example, and so stands for one at a fraction of the size.
    if model.shares_example and description.preprocess is None:
        contents[example_name] = pack(graph.example)
    return {name: torch.frombuffer(bytearray(content), dtype=torch.uint8) for name, content in contents.items()}


def read(description: bytes | None, origin: str) -> Metadata | None:
    return None if description is None else Metadata.from_json(description, f"the description inside {origin}")
