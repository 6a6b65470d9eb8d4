"""The pipeline's stages one at a time, for tests of a model or a back end. The stage classes are ExecuTorch's own."""

from executorch.backends.test.harness.stages import (
    Export,
    Partition,
    Quantize,
    RunPasses,
    Serialize,
    StageType,
    ToEdge,
    ToEdgeTransformAndLower,
    ToExecutorch,
)

from ptekit.testing.tester import Tester

__all__ = [
    "Export",
    "Partition",
    "Quantize",
    "RunPasses",
    "Serialize",
    "StageType",
    "Tester",
    "ToEdge",
    "ToEdgeTransformAndLower",
    "ToExecutorch",
]
