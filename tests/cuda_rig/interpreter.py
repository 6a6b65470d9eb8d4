"""Give Triton's interpreter what it lacks for Inductor's kernels: libdevice, bfloat16, TF32, speed, and bounds."""

import ctypes

import numpy as np
import torch
import triton.language as tl
from scipy import special
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

DRIVER = ctypes.CDLL("libcuda.so.1")
DRIVER.rig_holds.argtypes, DRIVER.rig_holds.restype = [ctypes.c_uint64] * 2, ctypes.c_bool

SAME_NAMES = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh floor ceil trunc fmod copysign hypot"
LIBDEVICE = {name: getattr(np, name) for name in f"{SAME_NAMES} isnan isinf signbit".split()} | {
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "nearbyint": np.rint,
    "pow": np.power,
    "erf": special.erf,
    "erfc": special.erfc,
}


def elementwise(function):
    def apply(*arguments):
        tensors = [interpreter.interpreter_semantic.to_tensor(x) for x in arguments]
        widest = max(tensors, key=lambda x: x.handle.data.size)
        result = function(*(x.handle.data for x in tensors))
        kind = tl.int1 if result.dtype == bool else tensors[0].dtype
        data = result if result.dtype == bool else result.astype(tensors[0].handle.data.dtype)
        return tl.tensor(TensorHandle(data, kind), tl.block_type(kind, widest.shape) if widest.shape else kind)

    return apply


def as_numbers(handle):
    """The interpreter holds a bfloat16 as its bits."""
    is_bfloat = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bfloat else handle.data


def cast(self, source, kind, *_):
    if kind.scalar != tl.bfloat16:
        return TensorHandle(as_numbers(source).astype(interpreter._get_np_dtype(kind)), kind.scalar)
    rounded = torch.from_numpy(as_numbers(source).astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def dot(self, a, b, total, precision, _):
    factors = [as_numbers(x).astype(total.data.dtype) for x in (a, b)]
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        factors = [(x.view(np.int32) & -(1 << 13)).view(np.float32) for x in factors]
    return TensorHandle(np.matmul(*factors) + total.data, total.dtype.scalar)


def reduce_by_halves(self, inputs):
    """The stock method calls the combining function once for each element."""
    inputs, axis = self.unravel(inputs, self.axis)
    kinds, arrays = [x.dtype for x in inputs], [x.handle.data for x in inputs]
    while arrays[0].shape[axis] > 1:
        halves = [np.split(x, 2, axis) for x in arrays]
        operands = [self.to_tensor(own[side], kind) for side in (0, 1) for own, kind in zip(halves, kinds, strict=True)]
        combined = self.combine_fn.fn(*operands)
        arrays = [x.handle.data for x in (combined if isinstance(combined, tuple) else [combined])]
    return [
        self.to_tensor(x if self.keep_dims else x.squeeze(axis), kind) for x, kind in zip(arrays, kinds, strict=True)
    ]


def within_bounds(stock, mask_position):
    def access(self, pointers, *rest):
        touched = pointers.data[rest[mask_position].data]
        if touched.size and not DRIVER.rig_holds(int(touched.min()), int(touched.max())):
            raise MemoryError("a kernel reaches outside its allocation")
        return stock(self, pointers, *rest)

    return access


def binary_op(self, lhs, rhs, op, stock=InterpreterBuilder.binary_op):
    """The stock method gives a comparison its operands' type, to which a later broadcast then converts it."""
    result = stock(self, lhs, rhs, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def call_device_function(self, *args, **kwargs):
    """The stock method patches the whole language again on every call."""
    return self.rewrite()(*args, **kwargs)


for name, function in LIBDEVICE.items():
    setattr(libdevice, name, elementwise(function))
InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
InterpreterBuilder.create_dot, InterpreterBuilder.binary_op = dot, binary_op
InterpreterBuilder.create_masked_load = within_bounds(InterpreterBuilder.create_masked_load, 0)
InterpreterBuilder.create_masked_store = within_bounds(InterpreterBuilder.create_masked_store, 1)
ReduceOps.generic_reduce = reduce_by_halves
interpreter._patch_lang(tl.standard.sum.fn)
interpreter.InterpretedFunction.__call__ = call_device_function
