"""What passes between a target and the lowering that all targets share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ptekit.binary import FORWARD
from ptekit.estimate import Estimate
from ptekit.integer_io import IntegerIo
from ptekit.precision import Precision

if TYPE_CHECKING:
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from executorch.exir.backend.partitioner import Partitioner
    from torch import Tensor, fx
    from torch.export import ExportedProgram

Forward = Callable[[Sequence["Tensor"]], Sequence["Tensor"]]
Setting = Mapping[str, int]
"""For each symbol of the dynamic axes, a position in their `sizes`."""
VanishingAxes = Mapping[int, tuple[int, ...]]
"""By output, the dynamic axes that it loses when their size is 1."""


@dataclass(frozen=True)
class DynamicAxis:
    input: int
    name: str
    axis: int
    symbol: str
    """Axes with the same symbol take the same position in their `sizes`."""
    sizes: range


@dataclass(frozen=True)
class LowerOptions:
    precision: Precision
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    """Extra methods that the program must hold."""
    compile_specs: Sequence[CompileSpec] | Mapping[str, str | bytes] = ()
    """The user's own, which replace the target's where their keys are the same."""
    on_cpu: Mapping[int, str] = field(default_factory=dict)
    """The operations that must not be delegated, by their origin marks, each with the reason."""
    integer_io: IntegerIo = field(default_factory=IntegerIo)
    edge_config: EdgeCompileConfig | None = None
    """In place of the target's own."""
    etrecord: bool = False
    inline_delegates: bool = False
    dump_delegates: bool = False
    dynamic_axes: Mapping[str, Sequence[DynamicAxis]] = field(default_factory=dict)
    """What each method promises to take."""
    vanishing_axes: Mapping[str, VanishingAxes] = field(default_factory=dict)
    method: str = FORWARD
    """The method that a flow is for."""

    def merged_specs(self, defaults: Sequence[CompileSpec]) -> list[CompileSpec]:
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        own = self.compile_specs
        if isinstance(own, Mapping):
            own = [CompileSpec(key, x if isinstance(x, bytes) else str(x).encode()) for key, x in own.items()]
        return list({spec.key: spec for spec in (*defaults, *own)}.values())


@dataclass(frozen=True)
class Lowering:
    edge: EdgeProgramManager
    refusal: Callable[[fx.Node], str | None] = lambda node: None
    """Why the partitioner left a node on the CPU."""
    stand_in: Forward | None = None
    """Runs what went into the vendor's compiler, where the file cannot run on this host."""
    intermediates: Mapping[str, bytes] = field(default_factory=dict)
    """What went into the vendor's compiler, by file suffix."""
    notes: tuple[str, ...] = ()
    """What the report should say."""
    estimate: Estimate | None = None
    keeps_alive: object = None
    """What `edge` needs until it is emitted."""


@dataclass(frozen=True)
class Flow:
    """A vendor's way from an exported program to its delegates.

    Each method has its own. The first one's `passes`, `edge_config` and `finish` serve all.
    """

    program: ExportedProgram
    """After the vendor's own first passes. Its inputs and outputs are floats, whatever `integer_io` says."""
    partitioner: Partitioner | None = None
    withhold: Callable[[Sequence[fx.Node]], None] = lambda nodes: None
    """Called before partitioning, with the edge nodes that the partitioner must leave."""
    passes: Any = None
    """Run on the edge program before partitioning."""
    edge_config: EdgeCompileConfig | None = None
    finish: Callable[[EdgeProgramManager], Lowering] = Lowering
    """Called after compiling."""
    makes_integer_io: bool = False
    """Whether the vendor's passes do that. Otherwise the conversions at the program's ends are cut off."""
