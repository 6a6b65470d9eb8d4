"""Choose among Inductor's candidate kernels by rule, where there is no GPU to time them on.

Left alone it takes the first: for every matrix product, a tile of 32 by 32 with no pipelining.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch._inductor.choices import InductorChoices
from torch._inductor.virtualized import V
from triton import Config

from ptekit.targets.cuda.architectures import Architecture

_ATTENTION_TILE = 64
_STAGES = 3
# Triton needs some shared memory beyond the operands, and two blocks on a multiprocessor hide each other's waits.
_SHARED_SHARE = 0.6
# Of a thread's 255 registers. Float32 has no tensor cores, and holds its operands in registers too.
_MOST_ACCUMULATORS = {2: 128, 4: 32}
_DEEPEST_STEP = {2: 64, 4: 32}


def merit(tile: Mapping[str, int], rows: int, columns: int, batch: int, itemsize: int, gpu: Architecture) -> Any:
    """Prefer what fits, then the most arithmetic for each byte loaded while every multiprocessor has work."""
    m, n, k, stages, warps = (tile[key] for key in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps"))
    width = 2 if itemsize <= 2 else 4
    fits_memory = (m + n) * k * itemsize * stages <= _SHARED_SHARE * (gpu.shared_kb << 10)
    fits_registers = m * n <= _MOST_ACCUMULATORS[width] * 32 * warps and k <= _DEEPEST_STEP[width]
    blocks = max(math.ceil(rows / m) * math.ceil(columns / n), 1)
    busy, useful = min(batch * blocks / gpu.multiprocessors, 1), rows * columns / (blocks * m * n)
    return fits_memory, fits_registers, round(busy * useful * m * n / (m + n), 3), k, -abs(stages - _STAGES), -warps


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
            def own_merit(config: Config) -> Any:
                # The template never gets more than four warps.
                tile = config.kwargs | {"num_stages": config.num_stages, "num_warps": min(config.num_warps, 4)}
                return merit(tile, _size(rows), _size(columns), 1, dtype_size, self._gpu)

            return [max(candidates(rows, columns, depth, dtype_size=dtype_size), key=own_merit)]

        return best

    def _finalize_template_configs(self, template_choices: Any, kernel_inputs: Any, *others: Any) -> list[Any]:
        choices = super()._finalize_template_configs(template_choices, kernel_inputs, *others)
        tiled = [choice for choice in choices if "BLOCK_M" in choice.params.to_kwargs()]
        if not tiled:
            return choices
        *batch, rows, columns = map(_size, tiled[0].layout.size)
        itemsize = kernel_inputs.nodes()[-1].get_dtype().itemsize
        return [max(tiled, key=lambda x: merit(x.params.to_kwargs(), rows, columns, math.prod(batch), itemsize, self._gpu))]


def _size(size: Any) -> int:
    return int(V.graph.sizevars.optimization_hint(size))
