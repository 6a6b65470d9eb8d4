"""What a back end must say about itself. Nothing outside `targets` knows a back end by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from ptekit.binary import Binary, FindWeights
from ptekit.errors import PtekitError, UsageError, did_you_mean
from ptekit.evidence import Evidence
from ptekit.precision import Precision
from ptekit.targets.flow import Flow, Forward, Lowering, LowerOptions

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import Quantizer

FOLDING = ("drop_no_ops", "fold_constants", "fold_batch_norm", "matmul_to_linear")
COMMON_REWRITES = ("fixed_ranks", "sizes_as_tensors", "runtime_operators", *FOLDING, "merge_clamps", "select_early")
AFTER_ATTENTION = ("drop_no_ops", "merge_duplicates", "fold_constants")
"""Tidies what a rewrite of attention leaves, such as the same work on the mask in every layer."""
SIXTEEN_BIT_STEPS = {
    Precision.INT8: Precision.A16W8,
    Precision.A8W4: Precision.INT8,
    Precision.A16W4: Precision.A16W8,
    Precision.A16W2: Precision.A16W8,
}
"""What a sensitive operation is widened to, on an NPU that has 16-bit activations."""
_BY_SPEED = (Precision.INT8, Precision.A16W8, Precision.FP16, Precision.A16W16, Precision.TF32, Precision.FP32)


@dataclass(frozen=True)
class Widening:
    """A more exact type that single operations of a quantized program can have."""

    precision: Precision
    cost: float
    """The time that it adds, as a share of the operation's."""
    growth: float = 0.0
    """The bytes that it adds to a weight, as a share of what float would add."""


@dataclass(frozen=True)
class Target(ABC):
    """One back end, set up for one chip.

    A target is pickled to the worker, where `start`, `flow`, `lower` and `open` run; the rest runs in the caller's
    process. Its module imports nothing heavy at the top, so that listing targets is quick.
    """

    chip: str | None = None
    sdk_python: str | None = None
    """Another interpreter to lower in, because the vendor's SDK is installed there."""

    name: ClassVar[str]
    summary: ClassVar[str]
    tested: ClassVar[str] = ""
    """What has and has not been run against the vendor's own tools and chips."""
    backend_id: ClassVar[str | None] = None
    """The id of its delegates in a .pte, by which any file finds the target that can run it."""
    compiler_modules: ClassVar[tuple[str, ...]] = ()
    """What `lower` imports, so that the worker can do it early."""
    is_accelerator: ClassVar[bool] = False
    """If so, a file in which nothing is delegated is refused: it would be the target's in name only."""
    uses_a_gpu: ClassVar[bool] = False
    """Whether its export is better on a machine that has one."""
    has_dynamic_shapes: ClassVar[bool] = True
    has_integer_io: ClassVar[bool] = True
    has_loops: ClassVar[bool] = False
    """Whether a graph may hold a loop. Otherwise a recurrent layer over a dynamic length is unrolled."""
    has_methods: ClassVar[bool] = False
    """Whether a program can hold methods other than `forward`."""
    shares_state: ClassVar[bool] = False
    """Whether several methods can have state, and the same."""
    generates_in: ClassVar[tuple[Precision, ...]] = ()
    """The precisions in which a model that writes text gets a cache. In any other it is exported as one pass."""
    takes_shortcuts: ClassVar[bool] = False
    """Whether tests show that its lowering gives the same program under `upstream/shortcuts`."""
    takes_sdk_python: ClassVar[bool] = False
    partitions_without_sdk: ClassVar[bool] = False
    """Whether a dry run can still lower, up to the vendor's compiler."""
    inlines_delegates: ClassVar[bool] = False
    """Whether delegates' data always stays inside the flatbuffer, as on a microcontroller."""
    relaxed: ClassVar[Mapping[Precision, Precision]] = {}
    """Precisions that the vendor's compiler takes, but computes in another."""
    folds_quantize: ClassVar[bool] = True
    """Whether weights reach `lower` as integers, rather than as floats behind a quantize operator."""
    rounding_margin_db: ClassVar[float] = 6.0
    """How far the file may stray from the simulated graph, above the noise of quantization itself."""
    agreement_db: ClassVar[float] = 40.0
    """An SQNR against the simulated graph that is enough, however little noise quantization adds."""
    float_cost: ClassVar[float] = 30.0
    """The time that an operation adds in float, as a multiple of its own. Beside an NPU, that is on the CPU."""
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

    @property
    def faults_spoil_process(self) -> bool:
        """Whether the worker must be replaced after its compiler or runtime has raised."""
        return False

    @abstractmethod
    def precisions(self) -> Sequence[Precision]:
        """List what the chip can do, the most exact first. With no chip, list what any can."""

    def fastest_first(self, *, is_mostly_linear: bool) -> Sequence[Precision]:
        """List what `-p auto` tries, for a model whose work is or is not mostly in linear layers."""
        return [precision for precision in _BY_SPEED if precision in self.precisions()] or self.precisions()[:1]

    def missing_tools(self) -> str | None:
        """Say what must be installed even for a dry run, and how. Must be quick."""
        return None

    def missing_sdk(self) -> str | None:
        """Say how to get the vendor's compiler, if it is missing and a dry run can do without it. Must be quick."""
        return None

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("ptekit.")

    @property
    def most_exact(self) -> Precision:
        return self.precisions()[0]

    def tools(self) -> str | None:
        """Identify what makes and runs its files, beyond Python packages. With None, its exports are never cached.

        Nor are those of another package's target, whose source the cache cannot follow.
        """
        return None

    def evidence(self) -> Evidence:
        """Say how a file can be tried on this host. Below EMULATED, `open` is not called."""
        return Evidence.RAN

    def compiler_environment(self) -> Mapping[str, str]:
        """Give variables that must hold from the start of the process that lowers, which is then one of its own."""
        return {}

    def rewrites(self, precision: Precision) -> Sequence[str]:
        return COMMON_REWRITES

    def in_process(self) -> AbstractContextManager[None]:
        """Surround all use of the vendor's Python code in the caller's process, such as its quantizer."""
        return nullcontext()

    def quantizer(self, precision: Precision, *, training: bool = False) -> Quantizer:
        """Make a PT2E quantizer, for calibration or for quantization-aware training."""
        raise NotImplementedError

    def widening(self, precision: Precision) -> Widening | None:
        """Say what a sensitive operation gets before it is left in float."""
        wider = SIXTEEN_BIT_STEPS.get(precision)
        return Widening(wider, 1.0) if wider and wider in self.precisions() else None

    def start(self) -> None:
        """Load the native libraries that `lower` and `open` need. May be called again."""
        from ptekit.upstream.runtime import stock_runtime

        stock_runtime()

    def flow(self, program: ExportedProgram, options: LowerOptions) -> AbstractContextManager[Flow]:
        """Give the vendor's passes and partitioner, within whatever they need. By default nothing is delegated."""
        if options.compile_specs:
            raise PtekitError(f"{self} has no delegate to take compile specs. Leave them out.")
        return nullcontext(Flow(program))

    def lower(self, programs: Mapping[str, ExportedProgram], options: LowerOptions) -> Lowering:
        """Partition and compile each method."""
        from ptekit.lowering.edge import to_edge_and_lower

        with ExitStack() as stack:
            flows = {
                name: stack.enter_context(self.flow(program, replace(options, method=name)))
                for name, program in programs.items()
            }
            return to_edge_and_lower(flows, options)

    def binary(self, pte: bytes, origin: str, find_weights: FindWeights) -> Binary:
        """Gather what a saved program needs in order to run, or refuse it if it cannot run on this host."""
        if not self.evidence().is_of_the_file:
            raise PtekitError(f"{origin} runs only on a chip ({self}), and nothing on this host emulates one.")
        return Binary(pte)

    def open(self, binary: Binary, method: str) -> Forward:
        """Load a method in its initial state."""
        from ptekit.upstream.runtime import load_method

        return load_method(binary.pte, method)

    def timed_steps(self, delegate: memoryview, names: Sequence[str]) -> Sequence[int | None] | None:
        """For the events that one of its delegates put into an ETDump, give each one's debug handle if that is known.

        Give None unless they are times by the runtime's own clock.
        """
        return None

    def open_together(self, binary: Binary, methods: Sequence[str]) -> Mapping[str, Forward]:
        """Load methods that share state."""
        from ptekit.upstream.runtime import load_methods

        return load_methods(binary.pte, methods)
