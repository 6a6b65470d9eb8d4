"""The driver imports this at its first launch. It finds each kernel's source by the cubin in the program."""

import ctypes
import hashlib
import json
import os
import re
import struct
import traceback
from pathlib import Path

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from cuda_rig.interpreter import DRIVER

FOLDER = Path(os.environ["RIG_FOLDER"])
SCALARS = {"i1": np.bool_, "u1": np.bool_, "i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
Arguments = ctypes.POINTER(ctypes.c_void_p)

kernels, launches = {}, []


def find_kernel(image, name):
    fatbin = ctypes.string_at(image, 16 + struct.unpack("<Q", ctypes.string_at(image + 8, 8))[0])
    compiled = (FOLDER / hashlib.sha256(name.encode()).hexdigest()).glob("*.cubin")
    cubin = next(file for file in compiled if file.read_bytes() in fatbin)
    if cubin not in kernels:
        record = json.loads(cubin.with_suffix(".json").read_text())
        # Inductor's decorator and driver set-up would ask for a device. Triton reads the source back from its file.
        source = re.sub(r"@triton_heuristics\..*?(?=@triton\.jit)", "", record["source"], flags=re.DOTALL)
        (path := cubin.with_suffix(".py")).write_text(source.replace("triton_helpers.set_driver_to_gpu()", ""))
        exec(compile(path.read_text(), path, "exec"), scope := {"__name__": name})
        kernels[cubin] = scope[name], record["arguments"], record["constants"]
    return kernels[cubin]


def read_argument(address, kind):
    dtype, triton_type = np.dtype(np.uint64 if kind.startswith("*") else SCALARS[kind]), tl.str_to_ty(kind, None)
    value = np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype).copy()
    return tl.tensor(TensorHandle(value, triton_type), triton_type)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_uint] * 3, Arguments)
def prepare(image, name, x, y, z, addresses):
    try:
        function, arguments, constants = find_kernel(image, name.decode())
        values = {key: read_argument(addresses[index], kind) for index, (key, kind) in enumerate(arguments.items())}
    except Exception:  # It cannot cross the C frames above this one.
        traceback.print_exc()
        return -1
    launches.append((name.decode(), lambda: function[x, y, z](**values, **constants)))
    return len(launches) - 1


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
def run(ticket):
    name, launch = launches[ticket] if ticket >= 0 else ("replay", lambda: None)
    with (FOLDER / "log").open("a") as log, np.errstate(all="ignore"):
        print(name, file=log)
        try:
            launch()
        except Exception:
            traceback.print_exc()
            return 0
    return 1


DRIVER.rig_set_callbacks(prepare, run)
