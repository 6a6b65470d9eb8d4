"""A folder of pictures or recordings. A sub-folder's name is the label of everything under it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ptekit.data.labels import Classes
from ptekit.data.samples import SampleReader
from ptekit.data.transcripts import transcripts
from ptekit.errors import PtekitError, explained
from ptekit.files import files_under
from ptekit.preprocess import ProcessorRecipe, Recipe
from ptekit.preprocess.media import SUFFIXES

_SPLITS = {
    *("train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"),
    *("calib", "calibration", "tune", "holdout", "batch", "shard", "fold", "chunk"),
}


def read(root: Path, reader: SampleReader) -> Iterator[tuple[Path, Any, str]]:
    preprocess = reader.model.preprocess
    medium = preprocess.medium if isinstance(preprocess, Recipe) else "image"
    if preprocess is None or medium not in SUFFIXES:
        raise PtekitError(
            f"{root} is a folder, but {reader.model.name} has no preprocessing for pictures or sound.\n"
            "  Pass a table for a text model or tensors in an .npz file, or give a ptekit.Model its preprocess."
        )
    files = list(files_under(root, SUFFIXES[medium]))
    if not files:
        raise PtekitError(f"{root} holds no {medium} files ({', '.join(sorted(SUFFIXES[medium]))}).")
    if isinstance(preprocess, ProcessorRecipe) and medium == "audio" and reader.model.has_text_labels:
        return _with_transcripts(root, files, preprocess, reader)
    folders = _label_folders([file.relative_to(root).parts[:-1] for file in files], reader.classes)
    labels = _labels(set(folders), root, reader)
    return ((file, labels.get(folder), str(file)) for file, folder in zip(files, folders, strict=True))


def _with_transcripts(
    root: Path, files: list[Path], recipe: ProcessorRecipe, reader: SampleReader
) -> Iterator[tuple[Path, Any, str]]:
    import soundfile

    said, seconds = (
        transcripts(root, files),
        recipe.longest(reader.signature.inputs[0]) / recipe.config["sampling_rate"],
    )
    for file in files:
        with explained(f"cannot read the recording {file}"):
            is_cut = soundfile.info(file).duration > seconds
        if is_cut:
            reader.notes.append(f"Recordings of more than {seconds:g} s were cut, and their transcripts not used.")
        yield file, None if is_cut else said.get(file), str(file)


def _label_folders(paths: list[tuple[str, ...]], classes: Classes | None) -> list[str]:
    """Take the top level, unless only a deeper one is named after the classes, as in `train/cat`."""
    levels = [[path[depth] if depth < len(path) else "" for path in paths] for depth in range(max(map(len, paths)) + 1)]
    if classes is None or classes.are_named_by(set(levels[0]) - {""}):
        return levels[0]
    named = (level for level in levels if classes.have_names(set(level)))
    # An archive often unpacks into one folder more.
    several = [level for level in levels if len(set(level)) > 1 and not all(map(_is_split, set(level)))]
    otherwise = levels[0] if len(set(levels[0])) == 1 else levels[-1]
    return next(named, None) or min(several, key=_mostly_mentions_splits, default=otherwise)


def _mostly_mentions_splits(level: list[str]) -> bool:
    names = set(level)
    return 2 * sum(not _SPLITS.isdisjoint(re.split(r"[\W\d_]", name.lower())) for name in names) > len(names)


def _is_split(name: str) -> bool:
    """Such as `val`, `test_set` or `train2017`, but not `test tube`."""
    return not name or re.sub(r"[\W\d_]|set|data|images?|split", "", name.lower()) in _SPLITS


def _labels(folders: set[str], root: Path, reader: SampleReader) -> dict[str, Any]:
    if reader.model.metric:
        return {name: name for name in folders if name}
    if reader.classes is None or folders == {""}:
        return {}
    try:
        labels = reader.classes.index_folders(folders - {""})
    except PtekitError as error:
        raise PtekitError(f"a sub-folder of {root} is misnamed, so rename or move it: {error}") from error
    if labels and not reader.classes.are_named_by(labels):
        first = ", ".join(sorted(labels)[:3]) + " and so on" * (len(labels) > 3)
        reader.notes.append(f"The sub-folders {first} were matched to the classes by sorted order, and not by name.")
    if not labels:
        reader.notes.append("The sub-folders are not named after the model's classes, so they were not used as labels.")
    return labels
