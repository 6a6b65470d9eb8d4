"""Steps of ExecuTorch's lowering that have no public name."""

from __future__ import annotations

from executorch.exir.program import _program
from torch.export import ExportedProgram


def lift_constants(program: ExportedProgram) -> None:
    """`to_edge_transform_and_lower` does this after the passes, which may add constants. `transform` does not."""
    _program.lift_constant_tensor_pass(program)
