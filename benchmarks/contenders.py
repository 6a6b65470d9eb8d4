"""Each contender exports a workload to bytes, and loads those as a function that runs on some number of threads."""

import copy
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

# The runtime must load before the quantized kernels, or XNNPACK runs several times slower.
from executorch.runtime import Runtime  # isort: skip
import executorch.kernels.quantized  # noqa: F401
import onnxruntime
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from executorch.exir._serialize import _deserialize_pte_binary
from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count, _unsafe_reset_threadpool
from onnxruntime.quantization import quantize_dynamic
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ptekit


def stock_bytes(module, calibration, precision):
    program = torch.export.export(copy.deepcopy(module), calibration[0])
    if precision != "fp32":
        config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=precision == "int8-dynamic")
        observed = prepare_pt2e(program.module(), XNNPACKQuantizer().set_global(config))
        for inputs in calibration:
            observed(*inputs)
        program = torch.export.export(convert_pt2e(observed), calibration[0])
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer


def stock(workload, precision):
    return stock_bytes(workload.module, workload.samples[:1], precision)


def ours(workload, precision):
    """The check is on and the cache is empty, as for a first export. A lossy file is timed, not refused."""
    gate = {} if precision == "fp32" else {"min_sqnr": -99}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, PTEKIT_CACHE=folder):
        return ptekit.export(workload.module, workload.samples[0], precision=precision, **gate).buffer


def onnx(workload, precision):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        exported = torch.onnx.export(workload.module, workload.samples[0], verbose=False)
        exported.save(path, external_data=False)
        if precision == "int8-dynamic":
            model = exported.model_proto
            del model.graph.value_info[:]  # The quantizer's own shape inference trips over the exporter's.
            quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
        return path.read_bytes()


def on_onnx_runtime(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(model, options)
    names = [spec.name for spec in session.get_inputs()]

    def run(inputs):
        return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=False)})[0])

    return run


def on_executorch(pte, threads=1):
    """All programs share one pool of threads, so those loaded with another number are no longer of use."""
    if _threadpool_get_thread_count() != threads:
        _unsafe_reset_threadpool(threads)
    program = Runtime.get().load_program(pte)
    method = program.load_method("forward")
    return lambda inputs, _owner=program: method.execute(inputs)[0]


def planned_bytes(pte):
    return sum(_deserialize_pte_binary(pte).program.execution_plan[0].non_const_buffer_sizes)


def milliseconds(runners, inputs, seconds=3, pause=0.0):
    """Medians, taken in turns so that a noisy neighbour slows all alike. In the pause, idle threads stop spinning."""
    times, end = defaultdict(list), time.perf_counter() + seconds
    while min(map(len, times.values()), default=0) < 7 or time.perf_counter() < end:
        for name, run in runners.items():
            if pause:
                time.sleep(pause)
                run(inputs)
            start = time.perf_counter()
            run(inputs)
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(own) for name, own in times.items()}


CONTENDERS = {"stock": (stock, on_executorch), "ptekit": (ours, on_executorch), "ONNX Runtime": (onnx, on_onnx_runtime)}
