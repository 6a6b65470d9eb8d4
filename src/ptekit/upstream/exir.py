"""Steps of ExecuTorch's lowering that have no public name."""

from __future__ import annotations

from executorch.exir import ExecutorchProgramManager
from executorch.exir.program import _program
from torch.export import ExportedProgram

from ptekit.errors import PtekitError


def lift_constants(program: ExportedProgram) -> None:
    """`to_edge_transform_and_lower` does this after the passes, which may add constants. `transform` does not."""
    _program.lift_constant_tensor_pass(program)


def weights_file(program: ExecutorchProgramManager) -> bytes | None:
    """Give the .ptd. The public way writes it into a folder."""
    files = list(program._tensor_data.values())
    if len(files) > 1:
        raise PtekitError("the program would need several weights files. Leave out the compile specs that name them.")
    return bytes(files[0]) if files else None
