"""`ptekit run`: from command-line inputs to readable results."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.cli.generate import STOPS
from ptekit.data.batching import join_rows, split
from ptekit.data.npz import match_arrays, read_whole
from ptekit.errors import PtekitError, UsageError
from ptekit.files import write_together
from ptekit.isolation import undisturbed_process
from ptekit.language.generate import writes_text
from ptekit.metadata import Metadata
from ptekit.report.terminal import Row
from ptekit.runtime.loaded import load
from ptekit.runtime.method import LoadedMethod
from ptekit.tensors import Tensors, dtype_name, probabilities

_MOST_VALUES_SHOWN = 6
_MOST_VALUES_IN_JSON = 4096


def run_file(
    file: Path,
    method: str | None,
    inputs: Sequence[str],
    pair: str | None,
    top: int,
    output: Path | None,
    *,
    verbose: bool,
) -> tuple[dict[str, Any], list[Row]]:
    if output and output.suffix.lower() != ".npz":
        raise UsageError(f"the outputs are saved as NumPy arrays. Name a file that ends in .npz, not {output}.")
    if output and output.exists() and any(os.path.isfile(text) and output.samefile(text) for text in inputs):
        raise UsageError(f"{output} is an input, and would be lost. Name another file with -o.")
    with undisturbed_process(verbose=verbose):
        program = (whole := load(file)).method(method)
        is_raw = method or output or not inputs or Path(inputs[0]).suffix.lower() in (".npy", ".npz")
        if writes_text(program.metadata) and not is_raw and pair is None:
            answers = [{"input": text, **whole.generate(text).to_dict()} for text in inputs]
            document = {"file": str(file), "evidence": program.target.evidence(), "results": answers}
            return document, [row for answer in answers for row in _text_rows(answer)]
        calls = [(name, rows, program.run(tensors)) for name, tensors, rows in _calls(program, inputs, pair)]
    count = len(calls[0][2])
    names = program.metadata.signature.output_names if program.metadata else [f"output.{i}" for i in range(count)]
    results = [
        {
            "input": name,
            "predictions": _predictions(program.metadata, outputs[0], rows, top),
            "outputs": [_summary(key, x) for key, x in zip(names, outputs, strict=True)],
        }
        for name, rows, outputs in calls
    ]
    if output:
        _save(output, names, [outputs for _, _, outputs in calls])
    document = {"file": str(file), "evidence": program.target.evidence(), "results": results}
    return document, [row for result in results for row in _rows(result)]


def _calls(program: LoadedMethod, inputs: Sequence[str], pair: str | None) -> Iterator[tuple[str, Tensors, int | None]]:
    """Yield each call's name, its tensors, and how many of its rows are real if not all."""
    about = program.metadata
    suffixes = {Path(text).suffix.lower() if os.path.isfile(text) else "" for text in inputs}
    for text in (x for x in inputs if Path(x).suffix.lower() in (".npy", ".npz") and not os.path.isfile(x)):
        raise PtekitError(f"there is no file {text}. Check its name.")
    if pair is not None and not (inputs and about and about.preprocess and about.preprocess.medium == "text"):
        raise UsageError("--pair goes with a first text, for a text model.")
    if not inputs:
        yield "the example", program.example(), None
    elif suffixes == {".npy"}:
        yield ", ".join(inputs), program.conform([read_whole(Path(text)) for text in inputs]), None
    elif suffixes == {".npz"}:
        for text in inputs:
            arrays = read_whole(Path(text))
            members = match_arrays(Path(text), list(arrays), program.inputs)
            yield text, program.conform([arrays[members[spec.name]] for spec in program.inputs]), None
    elif about and about.preprocess:
        for text in inputs:
            tensors = about.preprocess.prepare(text if pair is None else (text, pair), program.inputs[0])
            (sample,) = join_rows(split(about.signature.convert(tensors), None, about.signature), about.signature)
            yield text, sample.inputs, sample.rows
    else:
        takes = "; ".join(map(str, program.inputs))
        raise PtekitError(f"this file holds no preprocessing. Pass an existing .npz, or an .npy for each of: {takes}.")


def _predictions(
    about: Metadata | None, scores: torch.Tensor, rows: int | None, top: int
) -> list[list[dict[str, Any]]]:
    """Give the best classes for each row of a batch, or the single best for each token."""
    labels = about.labels if about else None
    if not about or not labels or len(labels) < 2 or not 1 <= scores.ndim <= 3 or scores.shape[-1] != len(labels):
        return []
    top = 1 if scores.ndim == 3 else min(top, len(labels))
    scores = torch.atleast_2d(scores)[:rows].flatten(0, -2)
    best = (scores.float().sigmoid() if about.multi_label else probabilities(scores)).topk(top)
    return [
        [{"label": labels[i], "index": i, "probability": _number(p)} for p, i in zip(chances, indices, strict=True)]
        for chances, indices in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]


def _summary(name: str, x: torch.Tensor) -> dict[str, Any]:
    values = [_number(value) for value in x.flatten()[:_MOST_VALUES_IN_JSON].tolist()]
    return {"name": name, "dtype": dtype_name(x.dtype), "shape": list(x.shape), "values": values}


def _number(value: Any) -> Any:
    """JSON has no NaN, infinity or complex numbers."""
    return value if isinstance(value, int | float) and math.isfinite(value) else str(value)


def _rows(result: dict[str, Any]) -> Iterator[Row]:
    yield "Input", result["input"]
    for row, predictions in enumerate(result["predictions"]):
        place = f"  [{row}]" if len(result["predictions"]) > 1 else ""
        yield from ((place, f"{float(p['probability']):6.1%}  {p['label']}") for p in predictions)
    for output in [] if result["predictions"] else result["outputs"]:
        shown = [f"{v:.4g}" if isinstance(v, float) else str(v) for v in output["values"][:_MOST_VALUES_SHOWN]]
        more = ", ..." if len(output["values"]) > len(shown) else ""
        yield "Output", f"{output['name']}: {output['dtype']}{output['shape']} = {', '.join(shown)}{more}"


def _text_rows(answer: dict[str, Any]) -> Iterator[Row]:
    yield from (("Input", answer["input"]), ("Text", answer["text"]))
    if answer["stop"] != "end":
        yield "Note", STOPS[answer["stop"]]


def _save(path: Path, names: Sequence[str], calls: Sequence[Tensors]) -> None:
    arrays: dict[str, Any] = {
        f"{call}/{name}" if len(calls) > 1 else name: (x.float() if x.dtype == torch.bfloat16 else x).numpy()
        for call, outputs in enumerate(calls)
        for name, x in zip(names, outputs, strict=True)
    }
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    write_together({path: archive.getvalue()})
