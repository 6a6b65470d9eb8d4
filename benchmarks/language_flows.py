"""Export a causal language model in 4 bits by another route: language_flows.py stock|optimum MODEL CONTEXT FILE.

`optimum` needs an interpreter that has optimum-executorch.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def stock(name: str, context: int, file: Path) -> None:
    import torch
    import transformers
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.update(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": context}
    )
    quantize_(model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
    length = torch.export.Dim("length", max=context - 1)
    program = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=context).export(
        input_ids=torch.ones(1, 3, dtype=torch.long),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
    )
    file.write_bytes(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)


def optimum(name: str, context: int, file: Path) -> None:
    options = "--task text-generation --recipe xnnpack --use_custom_sdpa --use_custom_kv_cache"
    options += f" --qlinear 8da4w --qembedding 8w --max_seq_len {context}"
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("optimum-cli"), "export", "executorch", "--model", name]
        subprocess.run([*command, *options.split(), "--output_dir", folder], check=True)
        shutil.move(Path(folder, "model.pte"), file)


if __name__ == "__main__":
    route, name, context, file = sys.argv[1:]
    {"stock": stock, "optimum": optimum}[route](name, int(context), Path(file))
