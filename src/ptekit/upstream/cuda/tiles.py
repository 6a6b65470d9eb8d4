"""Choose among Inductor's candidate kernels by rule, where there is no GPU to time them on.

Left alone it takes the first: for every matrix product, a tile of 32 by 32 with no pipelining.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor.choices import InductorChoices
from torch._inductor.virtualized import V
from triton import Config

from ptekit.targets.cuda.architectures import Architecture

_ATTENTION_TILE = 64
# Triton needs some shared memory beyond the operands, and two blocks on a multiprocessor hide each other's waits.
_SHARED_SHARE = 0.6
# With this many bytes of each row in flight, a block is taken to wait for memory half of the time.
_HALF_WAITING_BYTES = 256


@dataclass(frozen=True)
class Product:
    rows: int
    columns: int
    batch: int
    itemsize: int
    most_accumulators: int
    """Of a thread's 255 registers. The rest hold operands and addresses."""

    def merit(self, tile: Mapping[str, int], gpu: Architecture) -> tuple[bool, bool, float]:
        """Prefer what fits, and then the most arithmetic for each byte loaded while the whole GPU has work."""
        m, n, k, stages, warps = (tile[key] for key in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps"))
        in_flight = k * self.itemsize * stages
        fits_memory = (m + n) * in_flight <= _SHARED_SHARE * (gpu.shared_kb << 10)
        fits_registers = m * n <= self.most_accumulators * 32 * warps
        if self.itemsize > 2 or gpu.sm < 80:
            # Without tensor cores, a whole step of the operands is in registers too.
            fits_registers = 2 * m * n <= self.most_accumulators * 32 * warps and k <= 32
        blocks = max(math.ceil(self.rows / m) * math.ceil(self.columns / n), 1)
        busy = min(self.batch * blocks / gpu.multiprocessors, 1) * in_flight / (in_flight + _HALF_WAITING_BYTES)
        useful = self.rows * self.columns / (blocks * m * n)
        return fits_memory, fits_registers, busy * useful * m * n / (m + n)


def by_preference(configs: Sequence[Config]) -> Iterator[Config]:
    """Order one kernel's launch settings. Only attention's differ in their tiles. A last resort is not to pipeline."""
    ordered = sorted(
        configs, key=lambda x: sum(abs(x.kwargs.get(key, 0) - _ATTENTION_TILE) for key in ("BLOCK_M", "BLOCK_N"))
    )
    yield from ordered
    yield Config(ordered[0].kwargs, num_warps=ordered[0].num_warps, num_stages=1)


class TilesByRule(InductorChoices):
    """Sizes that are dynamic count as the example's."""

    def __init__(self, gpu: Architecture) -> None:
        super().__init__()
        self._gpu = gpu

    def get_conv_configs(self, device_type: str | None = "cuda") -> Any:
        candidates = super().get_conv_configs(device_type)

        def best(rows: Any, columns: Any, depth: Any, dtype_size: int) -> list[Config]:
            product = Product(_size(rows), _size(columns), 1, dtype_size, most_accumulators=64)

            def merit(config: Config) -> Any:
                # The template never gets more than four warps.
                launch = {"num_stages": config.num_stages, "num_warps": min(config.num_warps, 4)}
                return product.merit(config.kwargs | launch, self._gpu)

            return [max(candidates(rows, columns, depth, dtype_size=dtype_size), key=merit)]

        return best

    def _finalize_template_configs(self, template_choices: Any, kernel_inputs: Any, *others: Any) -> list[Any]:
        choices = super()._finalize_template_configs(template_choices, kernel_inputs, *others)
        tiled = [choice for choice in choices if "BLOCK_M" in choice.params.to_kwargs()]
        if not tiled:
            return choices
        *batch, rows, columns = map(_size, tiled[0].layout.size)
        itemsize = kernel_inputs.nodes()[-1].get_dtype().itemsize
        product = Product(rows, columns, math.prod(batch), itemsize, most_accumulators=128)
        return [max(tiled, key=lambda choice: product.merit(choice.params.to_kwargs(), self._gpu))]


def _size(size: Any) -> int:
    return int(V.graph.sizevars.optimization_hint(size))
