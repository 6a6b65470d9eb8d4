"""Run what a stage made, from its initial state."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from executorch import exir
from executorch.backends.test.harness.stages import Serialize, Stage
from torch import nn

from ptekit.binary import Binary
from ptekit.evidence import Evidence
from ptekit.isolation import borrowed
from ptekit.lowering.edge import to_executorch
from ptekit.runtime.session import Session
from ptekit.targets.base import Target
from ptekit.targets.flow import Lowering
from ptekit.tensors import Tensors, fresh_copies, tensors_in
from ptekit.testing.stages import program_of


def run_stage(
    stage: Stage, args: Sequence[Any], target: Target, lowering: Lowering | None, ptd: bytes | None, *, is_flat: bool
) -> Tensors:
    """`lowering` is the target's own, if that has happened by this stage, and `ptd` the weights that go with it."""
    artifact = stage.artifact
    if lowering and lowering.stand_in:
        return fresh_copies(lowering.stand_in(args))
    if lowering and isinstance(artifact, exir.EdgeProgramManager) and target.evidence() is Evidence.EMULATED:
        # The vendor's passes leave partitions that mean something else in PyTorch.
        artifact = to_executorch(copy.deepcopy(artifact), inline_delegates=False)
    if not isinstance(artifact, exir.ExecutorchProgramManager | bytes):
        return call(artifact if isinstance(artifact, nn.Module) else program_of(artifact).module(False), args)
    if lowering and is_flat:
        binary = Binary(artifact if isinstance(artifact, bytes) else artifact.buffer, ptd)
        with closing(Session(binary, target)) as session:
            return session.run(tuple(args))
    # The test's own back end may be registered in this process alone, or run in a way of its own.
    if not isinstance(stage.artifact, bytes):
        stage = Serialize()
        stage.run(artifact)
    target.start()
    return fresh_copies(tensors_in(stage.run_artifact(tuple(args))))


def call(module: nn.Module, args: Sequence[Any]) -> Tensors:
    with borrowed(module):
        return fresh_copies(tensors_in(module(*args)))
