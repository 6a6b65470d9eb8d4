"""An .npz file with an array for each input, and perhaps one of labels. The first axis counts the samples."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ptekit.data.samples import LABEL_NAMES
from ptekit.data.sampling import positions
from ptekit.errors import PtekitError, explained
from ptekit.limits import PROGRAM_BYTES, TENSOR_BYTES, require_within
from ptekit.signature import Signature, TensorSpec

_LESS = "Save fewer samples, along the first axis."


def read(path: Path, signature: Signature, most: int, notes: list[str]) -> Iterator[dict[str, Any]]:
    with explained(f"cannot read {path}", "Save it with numpy.savez."), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        arrays = [name.removesuffix(".npy") for name in archive.namelist()]
        members = match_arrays(path, arrays, signature.inputs)
        if "label" not in members and len(members) < len(arrays):
            notes.append(f"No array of {path.name} is named label, so none was used.")
        require_within(sum(x.file_size for x in archive.infolist()), PROGRAM_BYTES, "bytes unpacked", path, _LESS)
        files = {name: stack.enter_context(archive.open(f"{member}.npy")) for name, member in members.items()}
        columns = {name: _rows(path, file, most) for name, file in files.items()}
        counts = {members[name]: count for name, (count, _) in columns.items()}
        if len(set(counts.values())) > 1:
            raise PtekitError(f"the arrays in {path} differ in their first axis, which counts the samples: {counts}.")
        for row in zip(*(rows for _, rows in columns.values()), strict=True):
            yield dict(zip(columns, row, strict=True))


def read_rows(path: Path, most: int) -> Iterator[Any]:
    """For an .npy, which holds the samples of one input."""
    with explained(f"cannot read {path}", "Save it with numpy.save."), path.open("rb") as file:
        yield from _rows(path, file, most)[1]


def read_whole(path: Path) -> Any:
    """Give the array of an .npy, or those of an .npz by name."""
    with explained(f"cannot read {path}", "Save it with numpy.save or numpy.savez."):
        content = np.load(path, mmap_mode="r")
        is_one = isinstance(content, np.ndarray)
        size = content.nbytes if is_one else sum(member.file_size for member in content.zip.infolist())
        require_within(size, TENSOR_BYTES, "bytes unpacked", path, "Save the inputs of one call.")
        return np.array(content) if is_one else dict(content)


def match_arrays(path: Path, arrays: Sequence[str], inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Give the array for each input, and for `label`: by name if every input is named, or else in order."""
    names = [spec.name for spec in inputs]
    is_named = set(names) <= set(arrays)
    labels = [array for array in arrays if array.lower() in LABEL_NAMES and not (is_named and array in names)]
    rest = names if is_named else [array for array in arrays if array not in labels]
    if len(rest) == len(names) + 1 and not labels and rest[-1].startswith("arr_"):
        labels = [rest.pop()]
    is_in_order = len(rest) == 1 or all(array.startswith("arr_") for array in rest)
    if len(rest) != len(names) or len(labels) > 1 or not (is_named or is_in_order):
        raise PtekitError(f"{path} holds {', '.join(arrays)}. Name its arrays {', '.join(names)} and, if any, label.")
    return dict(zip([*names, "label"], [*rest, *labels], strict=False))


def _rows(path: Path, file: IO[bytes], most: int) -> tuple[int, Iterator[Any]]:
    """Read up to `most` rows of an array, one at a time, where numpy.load would read all of it."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_column_major, dtype = read_header(file)
    if dtype.hasobject or not shape:
        raise ValueError("an array holds Python objects or a single number")
    size, start, chosen = dtype.itemsize * math.prod(shape[1:]), file.tell(), positions(shape[0], most)
    require_within(size * (shape[0] if is_column_major else 1), TENSOR_BYTES, "bytes in one piece", path, _LESS)
    if is_column_major:
        file.seek(0)
        return shape[0], map(npy.read_array(file).__getitem__, chosen)

    def row(index: int) -> Any:
        file.seek(start + index * size)
        return np.frombuffer(file.read(size), dtype).reshape(shape[1:]).copy()[()]

    return shape[0], map(row, chosen)
