"""How much a check shows."""

from __future__ import annotations

from enum import Enum


class Evidence(str, Enum):  # noqa: UP042  A vendor's Python may have no StrEnum.
    RAN = "ran"
    EMULATED = "emulated"
    INTERMEDIATE_CHECKED = "intermediate checked"
    SIMULATED = "simulated"
    NOT_RUN = "not run"

    def __str__(self) -> str:
        return self.value

    @property
    def is_of_the_file(self) -> bool:
        """Whether the file itself runs on this host."""
        return self in (Evidence.RAN, Evidence.EMULATED)

    @property
    def is_of_the_graph(self) -> bool:
        """Whether a check has only the graph to run, in PyTorch."""
        return self in (Evidence.SIMULATED, Evidence.NOT_RUN)
