"""A double for MediaTek's compiler. It rejects dilated convolutions, as the real one does some of DeepLabV3's."""

import json
import sys


def compile(mlir, options):
    model, options = json.loads(mlir), options.split()
    assert "--relax-fp32" in options and sum(option.startswith("--platform-config=mt69") for option in options) == 1
    if "dilated" in model["operators"]:
        raise RuntimeError("cannot map a dilated convolution")
    return json.dumps(model | {"options": options, "python": sys.prefix}).encode()
