"""Take golden cases to a device, in the forms that ExecuTorch's stock runners read, and judge what comes back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError
from ptekit.evidence import Evidence
from ptekit.files import read_bytes, write_together
from ptekit.formats.bundle import write_bundle
from ptekit.formats.pte import PteFile
from ptekit.inspection import MethodSummary, describe
from ptekit.integer_io import IntegerIo
from ptekit.report import CheckReport
from ptekit.tensors import raw_bytes
from ptekit.verify.compare import Trial
from ptekit.verify.golden import Golden, Index
from ptekit.verify.replay import judge_golden

INPUT_LIST = "input_list.txt"
# As the runners for Qualcomm and MediaTek name them, and executor_runner with --output_file output_CASE.
_OUTPUT_NAMES = ("output_{case}_{index}.raw", "output_{case}_{index}.bin", "output_{case}-{index}.bin")


@dataclass(frozen=True)
class _Suite:
    """The cases of one method that a runner can repeat from a fresh start."""

    method: MethodSummary
    index: Index
    cases: Sequence[Trial]
    integer_io: IntegerIo


def bundle(pte: bytes, golden: Golden) -> bytes:
    """The outputs to expect are those that passed the check, since a runner knows no gate but a tolerance."""
    cases = {
        name: [(own.integer_io.encode(x.inputs), _as_in_the_file(own, x.tolerated or ())) for x in own.cases]
        for name, own in _suites(pte, golden).items()
    }
    return write_bundle(pte, cases)


def write_inputs(pte: bytes, golden: Golden, method: str | None, folder: Path) -> list[Path]:
    suite, lines = _raw_suite(pte, golden, method), []
    files: dict[Path, bytes] = {}
    for case, trial in enumerate(suite.cases):
        inputs = {f"input_{case}_{index}.raw": x for index, x in enumerate(suite.integer_io.encode(trial.inputs))}
        files |= {folder / name: raw_bytes(x).tobytes() for name, x in inputs.items()}
        lines.append(" ".join(inputs) + "\n")
    files[folder / INPUT_LIST] = "".join(lines).encode()
    write_together(files)
    return list(files)


def judge_outputs(pte: bytes, golden: Golden, method: str | None, folder: Path, min_db: float | None) -> CheckReport:
    suite = _raw_suite(pte, golden, method)
    results = [
        suite.integer_io.decode([_read(folder, case, *x) for x in enumerate(_as_in_the_file(suite, trial.expected))])
        for case, trial in enumerate(suite.cases)
    ]
    report = judge_golden(suite.index, suite.cases, results, Evidence.RAN, min_db)
    return report.model_copy(update={"ran_elsewhere": True})


def _suites(pte: bytes, golden: Golden) -> Mapping[str, _Suite]:
    about = describe(PteFile(pte, "the program"), "the program")
    suites: dict[str, _Suite] = {}
    for method in (x for x in about.methods if x.name in golden):
        index, cases = golden[method.name]
        if index.is_random:
            raise PtekitError("the model draws random numbers, so a device's outputs would match no saved ones.")
        if about.has_state:  # Only the very first call starts from the initial state.
            cases = cases[: not any(index.turns[:1])]
        scales = IntegerIo.from_constants(about.constants, len(method.inputs), len(method.outputs))
        suites |= {method.name: _Suite(method, index, cases, scales)} if cases else {}
    return suites


def _raw_suite(pte: bytes, golden: Golden, method: str | None) -> _Suite:
    """A raw file has no shape, so a runner takes it for the largest."""
    suites = _suites(pte, golden)
    if (name := method or (next(iter(suites)) if len(suites) == 1 else FORWARD)) not in suites:
        cause = f"no saved case of {name} starts afresh" if name in golden else f"there is no method {name}"
        raise PtekitError(f"{cause}. Choose a --method among: {', '.join(suites)}.")
    suite = suites[name]
    largest = [port.shape for port in suite.method.inputs]
    if not (cases := [trial for trial in suite.cases if [x.shape for x in trial.inputs] == largest]):
        raise PtekitError("no saved case has the largest shapes, which raw files need. Export with --bundle instead.")
    return _Suite(suite.method, suite.index, cases, suite.integer_io)


def _as_in_the_file(suite: _Suite, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return IntegerIo(inputs=suite.integer_io.outputs).encode(outputs)


def _read(folder: Path, case: int, index: int, like: Tensor) -> Tensor:
    paths = [folder / name.format(case=case, index=index) for name in _OUTPUT_NAMES]
    if len(found := [path for path in paths if path.exists()]) != 1:
        raise PtekitError(f"{folder} must hold exactly one of {', '.join(x.name for x in paths)}. Run every case.")
    if len(content := read_bytes(found[0])) != like.nbytes:
        raise PtekitError(f"{found[0]} has {len(content)} bytes, and that output {like.nbytes}. Run the same file.")
    return torch.frombuffer(bytearray(content), dtype=like.dtype).reshape(like.shape) if content else like
