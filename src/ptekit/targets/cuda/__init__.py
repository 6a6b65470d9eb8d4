"""NVIDIA's GPUs, through AOTInductor and Triton: tuned on the GPU where it is present, and cross-compiled where not."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from ptekit.binary import WEIGHTS_SUFFIX, Binary, FindWeights
from ptekit.errors import PtekitError, UsageError
from ptekit.evidence import Evidence
from ptekit.precision import Precision
from ptekit.targets.base import AFTER_ATTENTION, FOLDING, Target
from ptekit.targets.cuda.architectures import ARCHITECTURES
from ptekit.targets.cuda.gpu import find_gpu
from ptekit.targets.cuda.toolchain import missing_toolchain
from ptekit.targets.flow import Flow, Forward, Lowering, LowerOptions
from ptekit.worker import scratch

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from ptekit.formats.pte import Delegate

_NARROWING = {Precision.FP16: ["to_half"], Precision.BF16: ["to_bfloat16"]}


class Cuda(Target):
    name = "cuda"
    summary = "NVIDIA GPUs: 'cuda' for this machine's, or any by its architecture"
    tested = "cross-compiled, and run on the CPU behind a stand-in driver; never on a GPU"
    backend_id = "CudaBackend"
    compiler_modules = ("ptekit.upstream.cuda.flow",)
    is_accelerator = True
    uses_a_gpu = True
    has_methods = True

    @classmethod
    def chips(cls) -> Sequence[str]:
        return tuple(ARCHITECTURES)

    @classmethod
    def for_chip(cls, chip: str | None) -> Target:
        if spelt := re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)a?", chip or "", re.IGNORECASE):
            chip = f"sm_{spelt[1]}{spelt[2]}"
        gpu = find_gpu()
        if gpu.sm and chip in (None, f"sm_{gpu.sm}") and gpu.sm >= 75:
            return cls(f"sm_{gpu.sm}")
        if chip is None:
            raise PtekitError(
                f"-t cuda is for this machine's GPU. {gpu.obstacle or f'That is sm_{gpu.sm}, and too old.'}\n"
                f"  To compile with no GPU, name an architecture, as in -t cuda:sm_90: {', '.join(cls.chips())}."
            )
        if not spelt:
            raise UsageError(
                f"{chip!r} is no architecture, as sm_90 is. On the GPU's machine, this prints its number:\n"
                "  nvidia-smi --query-gpu=compute_cap --format=csv"
            )
        return super().for_chip(chip)

    @property
    def is_native(self) -> bool:
        """Whether the GPU is at hand to time kernels on."""
        return self.evidence() is Evidence.RAN

    @property
    def faults_spoil_process(self) -> bool:
        return self.is_native  # After an illegal access or a failed assertion, every CUDA call fails.

    def precisions(self) -> Sequence[Precision]:
        if self.chip == "sm_75":
            return Precision.FP32, Precision.FP16
        return Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16

    def missing_sdk(self) -> str | None:
        own = ARCHITECTURES.get(self.chip or "")
        if own and own.is_arm_only and platform.machine() != "aarch64":
            return f"{self.chip} comes only with Arm CPUs, and host code is built for this machine's. Export on Arm."
        return missing_toolchain()

    def evidence(self) -> Evidence:
        sm = find_gpu().sm
        # With no chip this is for a saved file, which needs no toolchain.
        is_runnable = sm and (self.chip is None or (self.chip == f"sm_{sm}" and not self.missing_sdk()))
        return Evidence.RAN if is_runnable else Evidence.NOT_RUN

    def compiler_environment(self) -> Mapping[str, str]:
        if self.is_native:
            return {}
        # Torch must not find some other GPU. It remembers what it is told of this one, so each gets its own worker.
        return {"CUDA_VISIBLE_DEVICES": "", "PTEKIT_CUDA_ARCHITECTURE": str(self.chip)}

    def rewrites(self, precision: Precision) -> Sequence[str]:
        attention = "fused_attention" if precision is Precision.BF16 else "batched_attention"
        return (*FOLDING, attention, "dense_convolution", *AFTER_ATTENTION, *_NARROWING.get(precision, ()))

    def flow(self, program: ExportedProgram, options: LowerOptions) -> AbstractContextManager[Flow]:
        from ptekit.upstream.cuda.flow import cuda_flow

        return cuda_flow(program, options, None if self.is_native else ARCHITECTURES[str(self.chip)])

    def lower(self, programs: Mapping[str, ExportedProgram], options: LowerOptions) -> Lowering:
        from ptekit.upstream.cuda.flow import name_weights_by_content

        for program in programs.values() if len(programs) > 1 else ():
            name_weights_by_content(program)
        return super().lower(programs, options)

    def binary(self, pte: bytes, origin: str, find_weights: FindWeights) -> Binary:
        from ptekit.targets.cuda.saved import Manifest, require_fitting_host, require_own_weights

        delegates = self._delegates(pte, origin)
        manifests = [Manifest.of(delegate, origin) for delegate in delegates]
        ptd = None
        if any(manifest.weights or not manifest.architectures for manifest in manifests):
            stated = delegates[0].specs.get("data_name", b"aoti_cuda_blob").decode(errors="replace")
            ptd, place = find_weights(stated + WEIGHTS_SUFFIX)
            require_own_weights(manifests, ptd, place, origin)
        require_fitting_host(delegates, manifests, find_gpu(), origin)
        return Binary(pte, ptd)

    def open(self, binary: Binary, method: str) -> Forward:
        from unittest.mock import patch

        from ptekit.targets.cuda.saved import GRAPH_SPEC
        from ptekit.upstream.runtime import load_method, stock_runtime

        # No file can ask for a CUDA graph. That is an option of the whole process, read as a method loads.
        replayable = {x.specs["method_name"] for x in self._delegates(binary.pte) if x.specs.get(GRAPH_SPEC) == b"ON"}
        option = {"enable_cuda_graph_for_method": method if method.encode() in replayable else ""}
        stock_runtime().backend_registry.set_option(self.backend_id, option)
        # The runtime reads weights only from a path, and unpacks the host code into TMPDIR. It needs neither later.
        with ExitStack() as stack:
            stack.callback(scratch.remove, folder := scratch.make_folder())
            stack.enter_context(patch.dict(os.environ, TMPDIR=str(folder)))
            if binary.ptd is None:
                return load_method(binary.pte, method)
            (weights := folder / "weights.ptd").write_bytes(binary.ptd)
            return load_method(binary.pte, method, str(weights))

    def _delegates(self, pte: bytes, origin: str = "the program") -> list[Delegate]:
        from ptekit.formats.pte import read_methods

        return [x for method in read_methods(pte, origin) for x in method.delegates if x.backend == self.backend_id]
