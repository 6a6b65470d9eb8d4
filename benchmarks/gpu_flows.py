"""The models of the GPU benchmarks, and the stock CUDA flow."""

import copy
import tempfile
from pathlib import Path

import torch
from executorch.backends.cuda.cuda_backend import CudaBackend
from executorch.backends.cuda.cuda_partitioner import CudaPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

from ptekit.binary import Binary

MODELS = {
    "resnet-50": "timm/resnet50.a1_in1k",
    "vit-base": "google/vit-base-patch16-224",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


def batches(workload, size):
    """Stack the workload's samples, starting each batch one sample further on."""
    samples = workload.samples
    rows = [[samples[(first + row) % len(samples)] for row in range(size)] for first in range(len(samples))]
    return [tuple(torch.cat(column) for column in zip(*batch, strict=True)) for batch in rows]


def cast(inputs, dtype):
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def stock(module, example, dtype):
    """As ExecuTorch's own CUDA example does it. For bfloat16 that casts the whole model."""
    program = torch.export.export(copy.deepcopy(module).to(dtype), cast(example, dtype))
    partitioner = CudaPartitioner([CudaBackend.generate_method_name_compile_spec("forward")])
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    emitted = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config).to_executorch()
    with tempfile.TemporaryDirectory() as folder:
        emitted.write_tensor_data_to_file(folder)
        return Binary(emitted.buffer, next(Path(folder).iterdir()).read_bytes())
