"""The models of the benchmark, each as a module from tensors to one tensor, with real inputs where there are some."""

from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from ptekit.models import load_model
from ptekit.preprocess.media import SUFFIXES
from ptekit.signature import TensorSpec

MODELS = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dinov2-small": "facebook/dinov2-small",
    "whisper-tiny-encoder": "openai/whisper-tiny",
}
SAMPLES = 8


class FirstOutput(torch.nn.Module):
    """One signature for all three exporters."""

    def __init__(self, module, keywords):
        super().__init__()
        self.module, self.keywords = module, keywords

    def forward(self, *tensors):
        if self.keywords:
            return self.module(**dict(zip(self.keywords, tensors, strict=True)))[0]
        return self.module(*tensors)


@dataclass
class Workload:
    name: str
    module: torch.nn.Module
    samples: list


def load_workload(name, data):
    """`name` is a key of MODELS or any model that ptekit can load. `data` is a folder to draw inputs from."""
    model = load_model(MODELS.get(name, name), dynamic=False)
    shape = next(iter(model.arguments().values())).shape
    spec, recipe = TensorSpec(name="input", dtype="float32", shape=shape), model.preprocess
    items = _items(recipe.medium, Path(data)) if data else []
    if items:
        samples = [recipe.prepare(item, spec, may_cut=True) for item in islice(cycle(items), SAMPLES)]
    else:
        samples = [recipe.invent(np.random.default_rng(seed), shape) for seed in range(SAMPLES)]
    return Workload(name, FirstOutput(model.module, list(model.kwargs)).eval(), samples)


def sqnr_db(expected, actual):
    return float(20 * torch.log10(expected.double().norm() / (expected.double() - actual).norm()))


def _items(medium, folder):
    if medium == "text":
        lines = [line for file in sorted(folder.rglob("*.tsv")) for line in file.read_text().splitlines()[1:]]
        return [line.split("\t")[0] for line in lines]
    return sorted(file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES[medium])
