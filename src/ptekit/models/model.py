"""The one type that every model source yields."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import jit, nn

from ptekit.binary import FORWARD
from ptekit.errors import PtekitError
from ptekit.language.eager import LanguageModel
from ptekit.language.spec import Alphabet
from ptekit.preprocess import Recipe
from ptekit.tensors import named_leaves
from ptekit.upstream.wrappers import unwrapped


@dataclass(frozen=True, eq=False)
class Model:
    """A module with all that is needed to export it, feed it data and judge it."""

    module: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    """As `torch.export.export` takes them. Every dynamic axis needs a maximum."""
    preprocess: Recipe | Callable[[Any], Any] | None = None
    """Turns a picture or a text into a sample. A recipe travels inside the .pte; a function cannot."""
    labels: Sequence[str] | None = None
    """The names of the classes that the first output scores. A dict from names to indices, or back, will do."""
    multi_label: bool = False
    """Whether each class is scored on its own, so that top-1 does not apply."""
    metric: Callable[[Any, Any], float] | None = None
    """Scores one result against its label, from 0 to 1, higher being better. The default is top-1."""
    shares_example: bool = True
    """Whether `args` and `kwargs` may travel inside the .pte. Turn this off if they are someone's data."""
    name: str = ""
    notes: tuple[str, ...] = ()
    """What the report should say about how the model was set up."""
    method: str = FORWARD
    """The module's method to export. A bound method, given as `module`, sets both."""
    language: LanguageModel | None = None
    """Set by ptekit on each method of a program that writes text."""
    alphabet: Alphabet | None = None
    """Set by ptekit on a speech model that was trained with CTC."""

    def __post_init__(self) -> None:
        if inspect.ismethod(bound := self.module) and isinstance(bound.__self__, nn.Module):
            object.__setattr__(self, "module", bound.__self__)
            object.__setattr__(self, "method", bound.__name__)
        if not isinstance(self.module, nn.Module):
            raise PtekitError(f"a Model's module must be an nn.Module, not {type(self.module).__name__}.")
        object.__setattr__(self, "module", unwrapped(self.module))
        if isinstance(self.module, jit.ScriptModule):
            raise PtekitError("torch.export cannot read TorchScript. Pass the module that was traced or scripted.")
        if not isinstance(self.kwargs, Mapping | None):
            raise PtekitError(f"kwargs is a {type(self.kwargs).__name__}. Pass all positional inputs in one tuple.")
        if not callable(getattr(self.module, self.method, None)):
            raise PtekitError(f"{type(self.module).__name__} has no method {self.method!r}. Name one that it has.")
        args = () if self.args is None else self.args
        object.__setattr__(self, "args", tuple(args) if type(args) in (tuple, list) else (args,))
        object.__setattr__(self, "kwargs", dict(self.kwargs or {}))
        object.__setattr__(self, "name", self.name or type(self.module).__name__)
        if self.labels is not None:
            object.__setattr__(self, "labels", _in_order(self.labels))

    @property
    def has_text_labels(self) -> bool:
        return bool(self.language or self.alphabet)

    def call_signature(self) -> inspect.Signature:
        return inspect.signature(getattr(self.module, self.method))

    def positional_names(self) -> tuple[str, ...]:
        """Name the parameters of `forward` that can be passed by position, and each item of its `*args`."""
        parameters = self.call_signature().parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        if rest is None and len(self.args) > len(names):
            raise PtekitError(f"got {len(self.args)} example inputs, but {self.method} takes ({', '.join(names)}).")
        return (*names, *(f"{rest}.{index}" for index in range(len(self.args) - len(names))))

    def arguments(self) -> dict[str, Any]:
        """Give `args` and then `kwargs`, all by name."""
        return {**dict(zip(self.positional_names(), self.args, strict=False)), **self.kwargs}

    def named_leaves(self) -> dict[str, Any]:
        return dict(named_leaves(self.arguments()))


def _in_order(labels: Any) -> tuple[str, ...]:
    if not isinstance(labels, Mapping):
        return tuple(map(str, labels))
    pairs = [(str(key), str(value)) for key, value in labels.items()]
    is_by_name = not any(isinstance(value, str) for value in labels.values())
    names = {index: name for name, index in pairs} if is_by_name else dict(pairs)
    if set(names) != set(map(str, range(len(pairs)))):
        raise PtekitError(f"the dict of labels does not number them from 0 to {len(pairs) - 1}. Pass a list of names.")
    return tuple(names[str(index)] for index in range(len(pairs)))
