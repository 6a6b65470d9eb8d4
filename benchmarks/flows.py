"""Export a model with the stock flow or with ptekit, and judge the bytes against eager, without ptekit's check."""

import argparse
import copy
import io
import logging
import math
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves

import ptekit
from ptekit.targets import find_target
from ptekit.upstream.runtime import stock_runtime
from ptekit.worker import WorkerError, shared_worker

LEAST_DB = {"fp32": 50, "fp16": 30}


def on_xnnpack(program, target):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])


def on_qnn(program, target):
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils as qnn

    specs = qnn.generate_qnn_executorch_compiler_spec(
        QcomChipset[target.chip], qnn.generate_htp_compiler_spec(use_fp16=True)
    )
    return qnn.to_edge_transform_and_lower_to_qnn(program, None, specs)


def lower_as_stock(archive, target):
    target.start()
    lower = {"xnnpack": on_xnnpack, "qnn": on_qnn}[target.name]
    return lower(torch.export.load(io.BytesIO(archive)), target).to_executorch().buffer


def stock(module, args, target):
    """In the worker, since it may crash."""
    torch.export.save(torch.export.export(module, copy.deepcopy(args)), archive := io.BytesIO())
    return shared_worker().call("lowering", lower_as_stock, archive.getvalue(), target)


def ours(module, args, target):
    return ptekit.export(module, args, target=target, cache=False).buffer


def execute(pte, inputs, target):
    target.start()
    program = stock_runtime().load_program(pte)
    return program.load_method("forward").execute(inputs)


def is_close(least_db, expected, actual):
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(expected, actual)
    finite = expected.isfinite()
    signal, noise = expected[finite].double().norm(), (expected[finite].double() - actual[finite]).norm()
    is_alike = torch.allclose(expected[~finite], actual[~finite], equal_nan=True)
    return bool(is_alike and noise <= signal * math.pow(10, -least_db / 20))


def verdict(flow, module, args, target):
    """Give the outcome, and a reason."""
    expected = [x for x in tree_leaves(copy.deepcopy(module)(*copy.deepcopy(args))) if isinstance(x, torch.Tensor)]
    try:
        pte = flow(module, args, target)
    except Exception as error:
        return "failed", " ".join(str(error).split())[:300]
    try:
        inputs = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in tree_leaves(args)]
        inputs = [x for x in inputs if flow is stock or isinstance(x, torch.Tensor)]
        results = shared_worker().call("running", execute, pte, inputs, target)
    except WorkerError as error:
        return "does not run", " ".join(str(error).split())[:300]
    actual = [x for x in results if isinstance(x, torch.Tensor)]
    # The stock flow also returns the inputs that a model writes into, first.
    actual = actual[-len(expected) :] if flow is stock else actual
    agrees = partial(is_close, LEAST_DB[target.precisions()[0]])
    return "right" if len(actual) == len(expected) and all(map(agrees, expected, actual)) else "wrong", ""


FLOWS = {"stock": stock, "ptekit": ours}


def main(description, models):
    """`models()` yields names, each with a function that returns a module and its arguments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="only the models whose names contain one of these")
    parser.add_argument("--flow", action="append", choices=FLOWS, help="default: both")
    parser.add_argument("--target", type=find_target, default="xnnpack", help="or qnn:CHIP, in fp16")
    parser.add_argument("--every", type=int, default=1, help="take every nth model")
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    counts = {flow: Counter() for flow in options.flow or FLOWS}
    chosen = (entry for entry in models() if not options.names or any(part in entry[0] for part in options.names))
    for name, build in islice(chosen, options.first, None, options.every):
        with torch.no_grad():
            module, args = build()
            for flow, own in counts.items():
                outcome, reason = verdict(FLOWS[flow], module, args, options.target)
                own[outcome] += 1
                if outcome != "right":
                    print(f"{flow}: {outcome}: {name} {reason}", flush=True)
    for flow, own in counts.items():
        print(f"{flow}, of {own.total()}: {', '.join(f'{count} {outcome}' for outcome, count in own.most_common())}")
