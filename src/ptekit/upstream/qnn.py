"""Use ExecuTorch's Qualcomm back end without its download, and without its changes to the process."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch


def generation(chip: str) -> int:
    """Give the version of the chip's NPU, such as 75."""
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset, _soc_info_table

    return int(_soc_info_table[QcomChipset[chip]].htp_info.htp_arch)


def _forbid_download() -> None:
    # With this unset, ExecuTorch downloads the SDK and may restart the process. Empty means "left to the caller".
    os.environ.setdefault("QNN_SDK_ROOT", "")


def load_libraries(folder: Path) -> None:
    """ExecuTorch opens QNN's libraries by bare name, so they must be loaded first, but after torch's libstdc++."""
    import_module("torch")
    _forbid_download()
    for library in ("libQnnHtp.so", "libQnnSystem.so"):
        ctypes.CDLL(str(folder / library), mode=ctypes.RTLD_GLOBAL)


@contextmanager
def contained_side_effects() -> Iterator[None]:
    """QnnQuantizer marks the SDK as set up for good, and on AMD hosts turns oneDNN off for good."""
    import torch
    from executorch.backends.qualcomm.utils import qnn_sdk_setup

    uses_onednn = torch.backends.mkldnn.enabled
    try:
        with patch.object(qnn_sdk_setup, "_sdk_ready", True):
            yield
    finally:
        torch.backends.mkldnn.enabled = uses_onednn
