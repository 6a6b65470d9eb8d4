"""What makes this installation's results its own."""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def installation() -> Iterator[Any]:
    """A report speaks of this host. Our own source counts, since it may be a checkout."""
    yield platform.node(), platform.machine(), sys.version
    yield _packages()
    yield source_digest()


def _packages() -> list[str]:
    """Importing Ray or setuptools puts the copies that it ships on the path. Its own version stands for those."""
    folders = {Path(entry).absolute() for entry in sys.path}
    shipped = {x for x in folders if x.parent.parent in folders and os.path.exists(x.parent / "__init__.py")}
    return sorted({path.name for folder in folders - shipped for path in folder.glob("*.dist-info")})


def source_digest() -> str:
    return hashlib.sha256(b"\0".join(x.read_bytes() for x in sorted(Path(__file__).parent.rglob("*.py")))).hexdigest()
