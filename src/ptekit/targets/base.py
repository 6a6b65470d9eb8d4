"""What a back end must say about itself. Nothing outside `targets` knows a back end by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from ptekit.errors import UsageError, did_you_mean
from ptekit.precision import Precision
from ptekit.report import Evidence

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from torch import Tensor
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

Forward = Callable[[Sequence["Tensor"]], Sequence["Tensor"]]

COMMON_REWRITES = ("drop_no_ops", "fold_constants", "fold_batch_norm", "matmul_to_linear")


@dataclass(frozen=True)
class LowerOptions:
    precision: Precision
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    """Extra methods that the program must hold."""
    compile_specs: Sequence[CompileSpec] = ()
    """The user's own, which replace the target's where their keys are the same."""

    def merged_specs(self, defaults: Sequence[CompileSpec]) -> list[CompileSpec]:
        return list({spec.key: spec for spec in (*defaults, *self.compile_specs)}.values())


@dataclass(frozen=True)
class Lowering:
    edge: EdgeProgramManager
    refusals: Mapping[str, str] = field(default_factory=dict)
    """Why the partitioner left each operator, such as `aten::embedding`, on the CPU."""


@dataclass(frozen=True)
class Target(ABC):
    """One back end, set up for one chip.

    A target is pickled to the worker, where `start`, `lower` and `open` run; the rest runs in the caller's process.
    Its module imports nothing heavy at the top, so that listing targets is quick.
    """

    chip: str | None = None

    name: ClassVar[str]
    summary: ClassVar[str]
    backend_id: ClassVar[str | None] = None
    """The id of its delegates in a .pte, by which any file finds the target that can run it."""
    compiler_modules: ClassVar[tuple[str, ...]] = ()
    """What `lower` imports, so that the worker can do it early."""
    is_accelerator: ClassVar[bool] = False
    """If so, a file in which nothing is delegated is refused: it would be the target's in name only."""
    has_dynamic_shapes: ClassVar[bool] = True
    folds_quantize: ClassVar[bool] = True
    """Whether weights reach `lower` as integers, rather than as floats behind a quantize operator."""
    rounding_margin_db: ClassVar[float] = 6.0
    """How far the file may stray from the simulated graph, above the noise of quantization itself."""
    check_samples: ClassVar[int] = 1000
    """How many of the user's samples the check runs through the file by default."""

    def __str__(self) -> str:
        return f"{self.name}:{self.chip}" if self.chip else self.name

    @classmethod
    def chips(cls) -> Sequence[str]:
        return ()

    @classmethod
    def for_chip(cls, chip: str | None) -> Target:
        """Check what follows the colon in a target's name."""
        chips = {known.lower(): known for known in cls.chips()}
        if not chips and chip:
            raise UsageError(f"{cls.name} takes no chip. Use the target {cls.name}.")
        if chips and not chip:
            raise UsageError(f"{cls.name} needs a chip, as in {cls.name}:CHIP. Choose from {', '.join(cls.chips())}.")
        if chip and chip.lower() not in chips:
            nearest = did_you_mean(f"{cls.name}:{chip}", (f"{cls.name}:{known}" for known in cls.chips()))
            raise UsageError(f"unknown chip {chip!r} for {cls.name}. {nearest}")
        return cls(chips[chip.lower()] if chip else None)

    @abstractmethod
    def precisions(self) -> Sequence[Precision]:
        """List what the chip can do, the most exact first. With no chip, list what any can."""

    def missing_tools(self) -> str | None:
        """Say what must be installed before this host can lower, and how. Must be quick."""
        return None

    def evidence(self) -> Evidence:
        """Say how a file can be tried on this host. With SIMULATED, `open` is not called and the graph is checked."""
        return Evidence.RAN

    def rewrites(self, precision: Precision) -> Sequence[str]:
        return COMMON_REWRITES

    def quantizing(self) -> AbstractContextManager[None]:
        """Surround all use of the target's quantizer, ours or the user's, with whatever it needs."""
        return nullcontext()

    def quantizer(self, precision: Precision, keep_float: frozenset[str]) -> Quantizer:
        """Make a PT2E quantizer that leaves the nodes named in `keep_float` alone."""
        raise NotImplementedError

    def start(self) -> None:
        """Load the native libraries that `lower` and `open` need. May be called again."""
        from ptekit.upstream.runtime import stock_runtime

        stock_runtime()

    @abstractmethod
    def lower(self, program: ExportedProgram, options: LowerOptions) -> Lowering:
        """Partition and compile."""

    def open(self, pte: bytes) -> Forward:
        """Load the program's `forward` in its initial state."""
        from ptekit.upstream.runtime import stock_runtime

        program = stock_runtime().load_program(pte)
        method = program.load_method("forward")
        # The program owns the method's memory, so it must live as long.
        return lambda inputs, _owner=program: method.execute(inputs)  # type: ignore[misc]
