"""Find targets: ours, and those that other packages offer through the `ptekit.targets` entry point."""

from __future__ import annotations

from collections.abc import Collection
from importlib.metadata import entry_points

from ptekit.errors import PtekitError, UsageError, did_you_mean, explained
from ptekit.precision import Precision
from ptekit.targets.base import Target
from ptekit.targets.cuda import Cuda
from ptekit.targets.ethos_u import EthosU
from ptekit.targets.neuropilot import Neuropilot
from ptekit.targets.neutron import Neutron
from ptekit.targets.openvino import Openvino
from ptekit.targets.portable import Portable
from ptekit.targets.qnn import Qnn
from ptekit.targets.xnnpack import Xnnpack

DEFAULT_TARGET = Xnnpack.name
_BUILT_IN: tuple[type[Target], ...] = (Xnnpack, Portable, Cuda, Qnn, Neutron, Neuropilot, EthosU, Openvino)


def target_kinds() -> dict[str, type[Target]]:
    kinds = {kind.name: kind for kind in _BUILT_IN}
    for entry in entry_points(group="ptekit.targets"):
        with explained(f"cannot load the target {entry.name} from {entry.module}", "Repair or remove that package."):
            kinds.setdefault(entry.name, entry.load())
    return kinds


def find_target(target: str | Target) -> Target:
    """Resolve a name such as `xnnpack` or `qnn:SM8650`, in any letter case."""
    if isinstance(target, Target):
        return target
    name, _, chip = target.strip().partition(":")
    kinds = target_kinds()
    if name.lower() not in kinds:
        with_chips = [f"{kind.name}:{known}" for kind in kinds.values() for known in kind.chips()]
        raise UsageError(f"unknown target {target!r}. {did_you_mean(target, [*kinds, *with_chips])}")
    return kinds[name.lower()].for_chip(chip or None)


def target_for_backends(backend_ids: Collection[str]) -> Target:
    """Choose the target that can run a file with these delegates. Any target's runtime has the default's as well."""
    kinds = [kind for kind in target_kinds().values() if kind.backend_id in backend_ids]
    return min(kinds, key=lambda kind: kind.backend_id == Xnnpack.backend_id, default=Portable)()


def require_tools(target: Target) -> None:
    if missing := target.missing_tools():
        raise PtekitError(f"{target} cannot be used here: {missing}")


def require_sdk(target: Target) -> None:
    if missing := target.missing_sdk():
        raise PtekitError(
            f"no .pte can be made for {target} here.\n  {missing}\n  --dry-run does all the rest without it."
        )


def choose_precision(target: Target, wanted: str | Precision | None) -> Precision:
    offered = target.precisions()
    precision = target.most_exact if wanted is None else Precision.parse(wanted)
    precision = target.relaxed.get(precision, precision)
    if precision not in offered:
        others = [
            name for name, kind in target_kinds().items() if name != target.name and precision in kind().precisions()
        ]
        elsewhere = f" Targets that have {precision}: {', '.join(others)}." if others else ""
        raise PtekitError(f"{target} does not offer {precision}. Use one of {', '.join(offered)}.{elsewhere}")
    return precision
