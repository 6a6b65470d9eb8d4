"""The steps of `to_edge_transform_and_lower_to_qnn`, which has no way to take a partitioner or to stop between them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from executorch.backends.qualcomm._passes import DecomposeDivMode, I64toI32, TagQuantIO
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.utils import constants
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
from executorch.exir import EdgeProgramManager
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch import fx
from torch.export import ExportedProgram

from ptekit.errors import PtekitError
from ptekit.integer_io import IntegerIo
from ptekit.nodes import is_integer_arithmetic, operator_name, origin
from ptekit.targets.flow import Flow, Lowering
from ptekit.upstream.refusals import qnn_refusals


@contextmanager
def qnn_flow(
    program: ExportedProgram, specs: list[Any], integer_io: IntegerIo, on_cpu: Container[int | None]
) -> Iterator[Flow]:
    # A delegate that owns a buffer gives garbage when the model reads the new value after updating it.
    partitioner = QnnPartitioner(specs, skip_mutable_buffer=True)
    manager = get_qnn_pass_manager_cls(partitioner.backend)()
    jobs = manager.get_capture_program_passes()
    jobs[TagQuantIO] = {
        constants.QCOM_PASS_ACTIVATE_KEY: bool(integer_io),
        constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY: {
            "get_quant_io_dtype_fn": lambda node: _integer_ends(node.graph, program, integer_io).get(node)
        },
    }
    # That pass gives a float quotient of integers. Without it the division stays on the CPU.
    divisions = (node for node in program.graph.nodes if operator_name(node) == "aten::div")
    jobs[DecomposeDivMode][constants.QCOM_PASS_ACTIVATE_KEY] = not any(map(is_integer_arithmetic, divisions))
    jobs[I64toI32][constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]["skip_node"] = _wide_inputs(program, on_cpu)
    program = manager.transform_for_export_pipeline(program)
    passes = manager.get_to_edge_transform_passes(program, passes_job=jobs, compiler_specs=specs)

    def finish(edge: EdgeProgramManager) -> Lowering:
        _require_ends_on_npu(edge.exported_program(), integer_io)
        if integer_io:
            _retype_ends(edge.exported_program())
        return Lowering(edge, refusal)

    with QnnManagerContext({"forward": specs}), qnn_refusals() as refusal:
        yield Flow(program, partitioner, _withhold, passes, qnn_edge_config(), finish, makes_integer_io=True)


def _wide_inputs(program: ExportedProgram, on_cpu: Container[int | None]) -> frozenset[Any]:
    """Stock cuts every int64 input to 32 bits, even where the arithmetic on it is kept on the CPU."""
    return frozenset(
        node.target
        for node in program.graph.find_nodes(op="placeholder")
        if any(origin(x) in on_cpu and getattr(x.meta.get("val"), "dtype", None) is torch.int64 for x in node.users)
    )


def _withhold(nodes: Sequence[fx.Node]) -> None:
    for node in nodes:
        node.meta[constants.QCOM_FALLBACK_NODE] = True


def _integer_ends(graph: fx.Graph, program: ExportedProgram, integer_io: IntegerIo) -> dict[fx.Node, torch.dtype]:
    signature = program.graph_signature
    inputs = graph.find_nodes(op="placeholder")[-len(signature.user_inputs) :]
    outputs = graph.output_node().args[0][-len(signature.user_outputs) :]  # type: ignore[index]
    sides = ((inputs, integer_io.inputs), (outputs, integer_io.outputs))
    return {nodes[index]: getattr(torch, x.dtype) for nodes, own in sides for index, x in own.items()}  # type: ignore[index,misc]


def _retype_ends(program: ExportedProgram) -> None:
    """ExecuTorch finds a delegate's types by running its graph, which is in float. BuildQuantIo breaks on that."""
    cast, tag = torch.ops.aten.to.dtype, constants.QCOM_QUANTIZED_IO
    for node in program.graph.find_nodes(op="placeholder"):
        if tag in node.meta:
            node.meta["val"] = node.meta["val"].to(node.meta[tag])
    for partition in get_lowered_backend_modules(program.graph_module):
        inner = partition.original_module
        output, inputs = inner.graph.output_node(), inner.graph.find_nodes(op="placeholder")
        for node in (node for node in inputs if tag in node.meta):
            with inner.graph.inserting_after(inputs[-1]):
                as_float = inner.graph.call_function(cast, (node, torch.float32))
            as_float.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(as_float, lambda user, own=as_float: user is not own)
        for node, spec in zip(output.args[0], inner.graph_signature.output_specs, strict=True):
            if tag in node.meta:
                with inner.graph.inserting_before(output):
                    as_integers = inner.graph.call_function(cast, (node, node.meta[tag]))
                as_integers.meta["val"] = node.meta["val"].to(node.meta[tag])
                output.replace_input_with(node, as_integers)
                spec.arg.name = as_integers.name
        inner.graph_module.recompile()


def _require_ends_on_npu(program: ExportedProgram, integer_io: IntegerIo) -> None:
    """The passes remove every conversion from the graph, so an operation on the CPU would read integers as floats."""
    for end in _integer_ends(program.graph, program, integer_io):
        writers = [] if end.op == "placeholder" else end.all_input_nodes if operator_name(end) == "getitem" else [end]
        for node in (*writers, *end.users):
            if node.op != "output" and operator_name(node) != "executorch_call_delegate":
                raise PtekitError(
                    f"--quantized-io needs the first and last operations on the NPU, but {operator_name(node)} is on "
                    "the CPU. Move it out of the model, or export with float inputs and outputs."
                )
