"""A double for MediaTek's converter. It holds its caller to what ExecuTorch's `preprocess.py` and MediaTek's own
example scripts do. What it makes is a JSON description, which runs nowhere.
"""

import json

import torch


class PyTorchV2Converter:
    __slots__ = (
        "allow_missing_quantization_ranges",
        "append_output_dequantize_ops",
        "append_output_dequantize_ops_indices",
        "input_quantization_bitwidths",
        "prepend_input_quantize_ops",
        "prepend_input_quantize_ops_indices",
        "program",
        "quantize",
    )

    @classmethod
    def from_exported_program(cls, program):
        assert isinstance(program, torch.export.ExportedProgram)
        converter = cls()
        converter.program = program
        return converter

    def convert_to_mlir(self):
        assert self.quantize and self.allow_missing_quantization_ranges
        operators = []
        for node in self.program.graph.nodes:
            if node.op != "call_function":
                continue
            name = node.target.__name__
            if "dequantize" in name and node.args[0].op == "placeholder":
                assert node.args[0].name in self.program.graph_signature.user_inputs, "use fold_quantize=False"
            is_dilated = "convolution" in name and max(node.args[5]) > 1
            operators.append("dilated" if is_dilated else name)
        assert any("quantize" not in name for name in operators), "a partition needs work to do"
        return json.dumps({"operators": operators, "float_inputs": self.prepend_input_quantize_ops_indices})
