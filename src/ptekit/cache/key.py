"""A digest of all that an export's program and report depend on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from ptekit.capture import Captured
from ptekit.data import Dataset
from ptekit.digests import all_nodes, digest, graph_digest
from ptekit.installation import installation
from ptekit.preprocess import Recipe
from ptekit.targets.base import Target
from ptekit.upstream.torch_internals import is_foreign


def export_key(
    methods: Mapping[str, Captured], datasets: Mapping[str, Dataset], target: Target, options: object
) -> str | None:
    """Give None if the result also depends on code that no digest can follow. `options` counts by its `repr`."""
    tools = target.tools() if target.is_built_in else None
    nodes = (node for own in methods.values() for node in all_nodes(own.graph))
    if tools is None or any(own.model.metric for own in methods.values()) or any(map(is_foreign, nodes)):
        return None
    each = (
        chain([name, graph_digest(own.graph)], _description(own), _data(datasets.get(name)))
        for name, own in methods.items()
    )
    return digest(chain((target, tools, options), installation(), chain.from_iterable(each)))


def _description(captured: Captured) -> Iterator[Any]:
    model = captured.model
    yield model.name, model.labels, model.multi_label, model.shares_example, captured.notes
    yield model.preprocess.model_dump_json() if isinstance(model.preprocess, Recipe) else None
    yield model.language and model.language.spec.to_json(), model.alphabet
    yield captured.signature.to_json(), list(map(str, captured.guards.assumptions()))
    yield from captured.graph.example


def _data(dataset: Dataset | None) -> Iterator[Any]:
    for sample in dataset or ():
        yield from (sample.labels, sample.rows, *sample.inputs)
    yield dataset and (len(dataset.sources), dataset.is_random, dataset.notes)
