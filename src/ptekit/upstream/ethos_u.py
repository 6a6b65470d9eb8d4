"""See what ExecuTorch's Arm back end hands to Vela, what Vela makes of it, and why an operation is left out."""

from __future__ import annotations

import csv
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from executorch.backends.arm.ethosu import EthosUPartitioner, backend
from torch import fx
from torch.fx.passes.operator_support import create_op_support

from ptekit.errors import UsageError
from ptekit.nodes import operator_name


@dataclass(frozen=True)
class Intermediate:
    tosa: bytes
    summary: Mapping[str, str]
    """Vela's, by column."""


class SelectivePartitioner(EthosUPartitioner):  # type: ignore[misc]
    """The stock one gives its reasons only as a table in the log."""

    def __init__(self, compile_spec: Any) -> None:
        self._withheld: set[fx.Node] = set()
        self._reporters: list[Any] = []
        super().__init__(compile_spec, [create_op_support(lambda _, node: node not in self._withheld)])

    def withhold(self, nodes: Sequence[fx.Node]) -> None:
        self._withheld.update(nodes)

    def refusal(self, node: fx.Node) -> str | None:
        rejected = (pair for reporter in self._reporters[-1:] for pair in reporter._rejected_nodes.items())
        return next((why for other, why in rejected if operator_name(other) == operator_name(node)), None)

    def _create_operator_support(self, containing_program: Any, reporter: Any) -> Any:
        self._reporters.append(reporter)
        return super()._create_operator_support(containing_program, reporter)


@contextmanager
def keeping_intermediates() -> Iterator[None]:
    """ExecuTorch keeps them only under a path that enters the file, where each partition overwrites the last."""
    stock_compile, stock_preprocess, made = backend.vela_compile, backend.EthosUBackend.preprocess, []

    def vela_compile(tosa: bytes, flags: list[str], **options: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = stock_compile(tosa, flags, **options | {"intermediate_path": folder})
            except SystemExit as error:  # From its argument parser.
                raise UsageError(f"Vela refuses the flags {' '.join(flags)}. Correct the compile specs.") from error
            (table,) = Path(folder).rglob("*_summary_*.csv")
            made.append(Intermediate(tosa, next(csv.DictReader(table.read_text().splitlines()))))
        return result

    def preprocess(edge_program: Any, compile_specs: Any) -> Any:
        result = stock_preprocess(edge_program, compile_specs)
        result._delegate_info_meta = made.pop()
        return result

    with (
        patch.object(backend, "vela_compile", vela_compile),
        patch.object(backend.EthosUBackend, "preprocess", staticmethod(preprocess)),
    ):
        yield
