"""Export a model with the stock flow or with ptekit, and judge the bytes against eager, without ptekit's check."""

import argparse
import copy
import io
import logging
import math
import warnings
from collections import Counter
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves

import ptekit
from ptekit.upstream.runtime import stock_runtime
from ptekit.worker import WorkerError, shared_worker

LEAST_DB = 50


def lower_as_stock(archive):
    stock_runtime()
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.load(io.BytesIO(archive))
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer


def stock(module, args):
    """In the worker, since it may crash."""
    torch.export.save(torch.export.export(module, copy.deepcopy(args)), archive := io.BytesIO())
    return shared_worker().call("lowering", lower_as_stock, archive.getvalue())


def ours(module, args):
    return ptekit.export(module, args).buffer


def execute(pte, inputs):
    program = stock_runtime().load_program(pte)
    return program.load_method("forward").execute(inputs)


def is_close(expected, actual):
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(expected, actual)
    finite = expected.isfinite()
    signal, noise = expected[finite].double().norm(), (expected[finite].double() - actual[finite]).norm()
    is_alike = torch.allclose(expected[~finite], actual[~finite], equal_nan=True)
    return bool(is_alike and noise <= signal * math.pow(10, -LEAST_DB / 20))


def verdict(flow, module, args):
    """Give the outcome, and a reason."""
    expected = [x for x in tree_leaves(copy.deepcopy(module)(*copy.deepcopy(args))) if isinstance(x, torch.Tensor)]
    try:
        pte = flow(module, args)
    except Exception as error:
        return "failed", " ".join(str(error).split())[:300]
    try:
        inputs = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in tree_leaves(args)]
        inputs = [x for x in inputs if flow is stock or isinstance(x, torch.Tensor)]
        actual = [x for x in shared_worker().call("running", execute, pte, inputs) if isinstance(x, torch.Tensor)]
    except WorkerError as error:
        return "does not run", " ".join(str(error).split())[:300]
    # The stock flow also returns the inputs that a model writes into, first.
    actual = actual[-len(expected) :] if flow is stock else actual
    return "right" if len(actual) == len(expected) and all(map(is_close, expected, actual)) else "wrong", ""


FLOWS = {"stock": stock, "ptekit": ours}


def main(description, models):
    """`models()` yields names, each with a function that returns a module and its arguments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="only the models whose names contain one of these")
    parser.add_argument("--flow", action="append", choices=FLOWS, help="default: both")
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
                outcome, reason = verdict(FLOWS[flow], module, args)
                own[outcome] += 1
                if outcome != "right":
                    print(f"{flow}: {outcome}: {name} {reason}", flush=True)
    for flow, own in counts.items():
        print(f"{flow}, of {own.total()}: {', '.join(f'{count} {outcome}' for outcome, count in own.most_common())}")
