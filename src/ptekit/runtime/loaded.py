"""A .pte as a callable."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from ptekit.binary import FORWARD, WEIGHTS_SUFFIX, FindWeights
from ptekit.errors import PtekitError
from ptekit.files import PathLike, read_bytes
from ptekit.formats.flatbuffer import reading
from ptekit.formats.pte import read_methods
from ptekit.program import Program, companion_path
from ptekit.runtime.method import LoadedMethod
from ptekit.runtime.session import Session
from ptekit.targets import require_tools, target_for_backends


def load(source: PathLike | Program | bytes | bytearray, *, data_path: PathLike | None = None) -> LoadedProgram:
    """Load a .pte, ours or not, to call it on this host as you would the module.

    `data_path` is its .ptd, if it has one and that is not beside it.
    """
    if isinstance(source, Program):
        return LoadedProgram(source.buffer, "the program", lambda _: (source.companions[WEIGHTS_SUFFIX], "its .ptd"))
    if isinstance(source, bytes | bytearray):
        return LoadedProgram(bytes(source), "the program", partial(_read_weights, None, data_path))
    return LoadedProgram(read_bytes(source), str(source), partial(_read_weights, Path(source).expanduser(), data_path))


def _read_weights(program: Path | None, data_path: PathLike | None, stated_name: str) -> tuple[bytes, str]:
    if data_path is None:
        if program is None:
            raise PtekitError("this program keeps its weights in a .ptd file. Pass that as data_path=.")
        # Beside a link or beside what it points to, and then under the name that another exporter gave it.
        places = [companion_path(path, WEIGHTS_SUFFIX) for path in (program, program.resolve())]
        data_path = next(filter(Path.exists, [*places, program.parent / Path(stated_name).name]), None)
        if data_path is None:
            raise PtekitError(
                f"{program} keeps its weights in {places[0]}, which is missing. Copy both files together."
            )
    return read_bytes(data_path), str(data_path)


class LoadedProgram:
    """Calling it runs `forward`. Other methods are its attributes."""

    def __init__(self, pte: bytes, origin: str, find_weights: FindWeights) -> None:
        listed = read_methods(pte, origin)
        self.method_names = tuple(x.name for x in listed if x.input_count or x.name == FORWARD)
        self._origin, self._constants = origin, {x.name: x for x in listed if not x.input_count}
        self._target = target_for_backends({delegate.backend for x in listed for delegate in x.delegates})
        self.binary = self._target.binary(pte, origin, find_weights)
        require_tools(self._target)
        self._methods: dict[str, LoadedMethod] = {}
        is_shared = self._target.shares_state and any(x.has_shared_state for x in listed)
        self._shared = Session(self.binary, self._target, *self.method_names) if is_shared else None
        if FORWARD in self.method_names:
            self.method()  # So that a damaged file is refused now.

    def method(self, name: str | None = None) -> LoadedMethod:
        """By default that is `forward`, or else the only one."""
        name = name or (self.method_names[0] if len(self.method_names) == 1 else FORWARD)
        if name not in self.method_names:
            others = ", ".join(self.method_names) or "none that takes an input"
            raise PtekitError(f"{self._origin} has no method named {name}. Choose from its methods: {others}.")
        if name not in self._methods:
            self._methods[name] = LoadedMethod(self.binary, name, self._target, self._origin, self._shared)
        return self._methods[name]

    def constant_number(self, name: str) -> int | None:
        """Give what a constant method such as `get_max_seq_len` returns, if the file has it."""
        with reading(self._origin):
            return int(self._constants[name].outputs[0].constant) if name in self._constants else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method()(*args, **kwargs)

    @property
    def generate(self) -> Any:
        """Write text: `generate(prompt, max_new_tokens=..., ...)`, as docs/language.md describes."""
        from ptekit.language.generate import generate

        return self.method("generate") if "generate" in self.method_names else partial(generate, self)

    def __getattr__(self, name: str) -> LoadedMethod:
        if name not in vars(self).get("method_names", ()):
            raise AttributeError(f"the program has no method named {name}")
        return self.method(name)

    def __repr__(self) -> str:
        return f"<ptekit program {', '.join(repr(self.method(name)) for name in self.method_names)}>"
