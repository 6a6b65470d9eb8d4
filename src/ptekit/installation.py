"""What makes this installation's results its own."""

from __future__ import annotations

import hashlib
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def installation() -> Iterator[Any]:
    """A report speaks of this host. Our own source counts, since it may be a checkout."""
    yield platform.node(), platform.machine(), sys.version
    yield sorted({path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")})
    yield source_digest()


def source_digest() -> str:
    return hashlib.sha256(b"\0".join(x.read_bytes() for x in sorted(Path(__file__).parent.rglob("*.py")))).hexdigest()
