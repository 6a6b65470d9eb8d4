"""An XNNPACK delegate's graph. The layout is that back end's schema.fbs, behind a header."""

from __future__ import annotations

import struct

from ptekit.formats.flatbuffer import Record

_NODES = 1  # XNNGraph
_KIND, _HANDLE = 0, 2  # XNode
LAYERS = {
    2: "XNNFullyConnected",
    7: "XNNConv2d",
    13: "XNNDepthwiseConv2d",
    37: "XNNBatchMatrixMultiply",
    39: "XNNConvTranspose2d",
}


def layer_handles(delegate: memoryview) -> list[int]:
    """Give the debug handle of each product and convolution, in order."""
    start = struct.unpack_from("<I", delegate, 10)[0] if bytes(delegate[4:8]) == b"XH00" else 0
    return [x.number(_HANDLE, "I") for x in Record(delegate[start:]).items(_NODES) if x.number(_KIND, "B") in LAYERS]
