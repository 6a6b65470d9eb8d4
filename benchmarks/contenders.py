"""Each contender exports a workload, and returns the size of its file and a function that runs it on one thread."""

import copy
import tempfile
from pathlib import Path

# The runtime must load before the quantized kernels, or XNNPACK runs several times slower.
from executorch.runtime import Runtime  # isort: skip
import executorch.kernels.quantized  # noqa: F401
import onnxruntime
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from onnxruntime.quantization import quantize_dynamic
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ptekit

_unsafe_reset_threadpool(1)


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
    return on_executorch(stock_bytes(workload.module, workload.samples[:1], precision))


def ours(workload, precision):
    """The check is on, as it is by default, and is part of the export time. A lossy file is timed, not refused."""
    gate = {} if precision == "fp32" else {"min_sqnr": 0}
    return on_executorch(ptekit.export(workload.module, workload.samples[0], precision=precision, **gate).buffer)


def onnx_runtime(workload, precision):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        exported = torch.onnx.export(workload.module, workload.samples[0], verbose=False)
        exported.save(path, external_data=False)
        if precision == "int8-dynamic":
            model = exported.model_proto
            del model.graph.value_info[:]  # The quantizer's own shape inference trips over the exporter's.
            quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
        size, session = path.stat().st_size, onnxruntime.InferenceSession(path, options)
    names = [spec.name for spec in session.get_inputs()]

    def run(inputs):
        return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=False)})[0])

    return size, run


def on_executorch(pte):
    program = Runtime.get().load_program(pte)
    method = program.load_method("forward")
    return len(pte), lambda inputs, _owner=program: method.execute(inputs)[0]


CONTENDERS = {"stock": stock, "ptekit": ours, "ONNX Runtime": onnx_runtime}
