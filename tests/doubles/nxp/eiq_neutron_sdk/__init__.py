"""A double for NXP's SDK. It holds its caller to what ExecuTorch's `neutron_compiler_manager.py` does, and answers in
the form that `neutron_node_extraction.py` reads. Its microcode is a digest, which runs nowhere.

DOUBLE_CRASHES_ON names a TFLite operator on which the compiler dies, as the real one may.
"""

import hashlib
import os
from types import SimpleNamespace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite

MICROCODE = b"test double:"
_TARGETS = {"imxrt700": SimpleNamespace(name="imxrt700", npu=SimpleNamespace(subsystem=False, hwVersion=2, numMacs=8))}


class _Options:
    __slots__ = ("dumpKernelSelectionCode", "excludeGraphPasses", "fetchConstantsToSRAM", "minNumOpsPerGraph")


class CompilationContext:
    __slots__ = ("compilationOpts", "targetOpts")

    def __init__(self):
        self.compilationOpts = _Options()


def compileModel(content, context):
    assert isinstance(content, list) and context.targetOpts is _TARGETS["imxrt700"]
    model = tflite.ModelT.InitFromPackedBuf(bytearray(content))
    (graph,) = model.subgraphs
    assert graph.operators, "a partition needs work to do"
    assert {graph.tensors[index].type for index in (*graph.inputs, *graph.outputs)} == {tflite.TensorType.INT8}
    used = {max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes}
    if getattr(tflite.BuiltinOperator, os.environ.get("DOUBLE_CRASHES_ON", ""), None) in used:
        os.abort()

    def add_tensor(data):
        model.buffers.append(tflite.BufferT(data=np.frombuffer(data, np.uint8)))
        graph.tensors.append(tflite.TensorT(name=b"added", buffer=len(model.buffers) - 1))
        return len(graph.tensors) - 1

    place = b"sram" if context.compilationOpts.fetchConstantsToSRAM else b"flash"
    parts = [add_tensor(x) for x in (MICROCODE + place, hashlib.sha256(bytes(content)).digest(), b"kernels")]
    graph.operators = [tflite.OperatorT(inputs=[*graph.inputs, *parts], outputs=[*graph.outputs, add_tensor(b"0")])]
    custom = tflite.BuiltinOperator.CUSTOM
    model.operatorCodes = [tflite.OperatorCodeT(custom, b"NeutronGraph", builtinCode=custom)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return list(builder.Output())


neutron_compiler = SimpleNamespace(
    CompilationContext=CompilationContext, compileModel=compileModel, getNeutronTarget=_TARGETS.__getitem__
)
neutron_library_utils = SimpleNamespace(isNeutronTarget=_TARGETS.__contains__, getNeutronTargets=_TARGETS.values)
