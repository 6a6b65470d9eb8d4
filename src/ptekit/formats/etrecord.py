"""What an ETRecord says of where each instruction came from.

ExecuTorch's own reader also unpickles the weights. This reads only the archive's JSON.
"""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ptekit.errors import explained
from ptekit.limits import GRAPH_BYTES, require_within

ETRECORD_SUFFIX = ".etrecord"

Handles = Mapping[int, Sequence[int]]
"""The debug handles of each instruction."""


def by_instruction(debug_handle_map: Mapping[Any, Any]) -> Handles:
    return {int(step): own if isinstance(own, list) else [own] for step, own in debug_handle_map.items()}


@dataclass(frozen=True)
class Sources:
    handles: Handles
    modules: dict[int, str]
    """The path of the innermost module, for each handle."""


def name_program(record: IO[bytes], pte: bytes) -> None:
    """In the archive's comment, since ExecuTorch's reader would take another member for a graph."""
    with zipfile.ZipFile(record, "a") as file:
        file.comment = _mark(pte)


def is_anothers(path: Path, pte: Any) -> bool:
    """A record from the stock flow names no program, and is taken on trust."""
    with explained(f"cannot read {path}", "Export again with --etrecord."), zipfile.ZipFile(path) as file:
        return bool(file.comment) and file.comment != _mark(pte)


def _mark(pte: Any) -> bytes:
    return b"sha256:" + hashlib.sha256(pte).hexdigest().encode()


def read_sources(path: Path, method: str) -> Sources:
    with (
        explained(f"cannot read the method {method} in {path}", "Export again with --etrecord."),
        zipfile.ZipFile(path) as file,
    ):
        handles = _json(file, "debug_handle_map")[method]
        program = _json(file, f"edge_dialect_exported_program/{method}")
        described = (node["metadata"] for node in program["graph_module"]["graph"]["nodes"])
        return Sources(
            by_instruction(handles),
            {
                int(x["debug_handle"]): _innermost(x.get("nn_module_stack", ""))
                for x in described
                if "debug_handle" in x
            },
        )


def _json(file: zipfile.ZipFile, name: str) -> Any:
    require_within(file.getinfo(name).file_size, GRAPH_BYTES, "bytes of graph", file.filename, "Export it again.")
    return json.loads(file.read(name))


def _innermost(stack: str) -> str:
    """Its entries are `key,path,class`, with semicolons between."""
    return stack.rpartition(";")[2].partition(",")[2].rpartition(",")[0]
