"""The order of the stages, and a stage whose work is a step of the pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from executorch.backends.test.harness.stages import Stage, StageType
from torch import fx
from torch.export import ExportedProgram

from ptekit.errors import PtekitError

_LOWERING = (StageType.TO_EDGE, StageType.TO_EDGE_TRANSFORM_AND_LOWER)


class StageError(PtekitError, AssertionError):
    """A stage is out of order. The harness asserts that, so tests may expect either class."""


def require_next(wanted: StageType, done: list[StageType]) -> None:
    allowed = _next_stages(done)
    if wanted not in allowed:
        place = f"after {_call(done[-1])}" if done else "first"
        advice = f"Call {' or '.join(map(_call, allowed))} next" if allowed else "No stage follows that"
        raise StageError(f"{_call(wanted)} cannot come {place}. {advice}.")


def _next_stages(done: list[StageType]) -> tuple[StageType, ...]:
    # Passes leave a program in the dialect that it was in.
    latest = next((kind for kind in reversed(done) if kind is not StageType.RUN_PASSES), None)
    return {
        None: (StageType.QUANTIZE, StageType.EXPORT),
        StageType.QUANTIZE: (StageType.EXPORT,),
        StageType.EXPORT: (*_LOWERING, StageType.RUN_PASSES),
        StageType.TO_EDGE: (StageType.PARTITION, StageType.RUN_PASSES, StageType.TO_EXECUTORCH),
        StageType.TO_EDGE_TRANSFORM_AND_LOWER: (StageType.TO_EXECUTORCH, StageType.PARTITION, StageType.RUN_PASSES),
        StageType.PARTITION: (StageType.TO_EXECUTORCH, StageType.RUN_PASSES),
        StageType.TO_EXECUTORCH: (StageType.SERIALIZE,),
        StageType.SERIALIZE: (),
    }[latest]


def _call(kind: StageType) -> str:
    return f"{kind.name.lower()}()"


class Step(Stage):  # type: ignore[misc]
    def __init__(self, kind: StageType, work: Callable[[Any], Any]) -> None:
        self._kind, self._work = kind, work
        self._artifact: Any = None

    def stage_type(self) -> StageType:
        return self._kind

    def run(self, artifact: Any, inputs: Any = None) -> None:
        self._artifact = self._work(artifact)

    @property
    def artifact(self) -> Any:
        return self._artifact

    @property
    def graph_module(self) -> fx.GraphModule:
        made = self._artifact
        return made if isinstance(made, fx.GraphModule) else program_of(made).graph_module

    def artifact_str(self) -> Any:
        return self.graph_module if isinstance(self._artifact, fx.GraphModule) else program_of(self._artifact)


def program_of(artifact: Any) -> ExportedProgram:
    return artifact if isinstance(artifact, ExportedProgram) else artifact.exported_program()
