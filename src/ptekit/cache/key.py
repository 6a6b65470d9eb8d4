"""A digest of all that an export's program and report depend on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, fx

from ptekit.capture import Captured
from ptekit.data import Dataset
from ptekit.installation import installation
from ptekit.preprocess import Recipe
from ptekit.targets.base import Target
from ptekit.tensors import raw_bytes
from ptekit.upstream.torch_internals import is_foreign

_META = ("nn_module_stack", "stack_trace", "custom")


def export_key(
    methods: Mapping[str, Captured], datasets: Mapping[str, Dataset], target: Target, options: object
) -> str | None:
    """Give None if the result also depends on code that no digest can follow. `options` counts by its `repr`."""
    tools = target.tools() if type(target).__module__.startswith("ptekit.") else None
    nodes = (node for own in methods.values() for graph in _graphs(own) for node in graph.nodes)
    if tools is None or any(own.model.metric for own in methods.values()) or any(map(is_foreign, nodes)):
        return None
    digest = hashlib.sha256()

    def add(part: Any) -> None:
        if isinstance(part, Tensor):
            add((part.dtype, part.shape))
        content: Any = raw_bytes(part) if isinstance(part, Tensor) else repr(part).encode()
        digest.update(len(content).to_bytes(8))
        digest.update(content)

    for part in (target, tools, options, *installation()):
        add(part)
    for name, captured in methods.items():
        for parts in (
            [name],
            _description(captured),
            _structure(captured),
            _data(datasets.get(name)),
        ):
            for part in parts:
                add(part)
    return digest.hexdigest()


def _description(captured: Captured) -> Iterator[Any]:
    model = captured.model
    yield model.name, model.labels, model.multi_label, model.shares_example, captured.notes
    yield model.preprocess.model_dump_json() if isinstance(model.preprocess, Recipe) else None
    yield model.language and model.language.spec.to_json(), model.alphabet
    yield captured.signature.to_json(), captured.graph.vanishing, list(map(str, captured.guards.assumptions()))
    yield from captured.graph.example


def _graphs(captured: Captured) -> list[fx.Graph]:
    return [part.graph for part in captured.graph.module.modules() if isinstance(part, fx.GraphModule)]


def _structure(captured: Captured) -> Iterator[Any]:
    for node in (node for graph in _graphs(captured) for node in graph.nodes):
        yield node.op, node.name, str(node.target), node.args, node.kwargs, [node.meta.get(key) for key in _META]
    for name, weight in captured.graph.module.state_dict().items():
        yield from (name, weight)


def _data(dataset: Dataset | None) -> Iterator[Any]:
    for sample in dataset or ():
        yield from (sample.labels, sample.rows, *sample.inputs)
    yield dataset and (len(dataset.sources), dataset.is_random, dataset.notes)
