"""Export for Qualcomm's NPU with ptekit and with the stock flow, and run both files on the emulator."""

import argparse
import logging
import time
from itertools import islice
from pathlib import Path

import torch

import ptekit
from ptekit.capture import capture
from ptekit.capture.flat import FlatModule
from ptekit.data import open_data
from ptekit.models import load_model
from ptekit.quantize import calibration_inputs
from ptekit.targets.qnn import Qnn
from ptekit.verify.compare import Meter

CHIP = "SM8650"


def stock_export(module, calibration, dtype):
    """Qualcomm's example scripts: per-channel weights and the default observer."""
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils as qnn
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    module = torch.export.export(module, calibration[0]).module()
    if dtype != "fp16":
        quantizer = QnnQuantizer(soc_model=QcomChipset[CHIP])
        quantizer.set_default_quant_config(
            QuantDtype[f"use_{dtype}"], is_conv_per_channel=True, is_linear_per_channel=True
        )
        observed = prepare_pt2e(module, quantizer)
        for inputs in calibration:
            observed(*inputs)
        module = convert_pt2e(observed)
    specs = qnn.generate_qnn_executorch_compiler_spec(
        QcomChipset[CHIP], qnn.generate_htp_compiler_spec(use_fp16=dtype == "fp16")
    )
    program = torch.export.export(module, calibration[0])
    return qnn.to_edge_transform_and_lower_to_qnn(program, None, specs).to_executorch().buffer


def sqnr_db(pte, samples, expected):
    program, meter = ptekit.load(pte).method("forward"), Meter(1)
    for inputs, outputs in zip(samples, expected, strict=True):
        meter.add(outputs[:1], program.run(inputs)[:1])
    return meter.sqnr_db()[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dtype", help="in Qualcomm's spelling, such as fp16, 8a8w or 16a8w")
    parser.add_argument("tune", type=Path, help="data to calibrate and check on")
    parser.add_argument("test", type=Path, help="other data, to measure on")
    parser.add_argument("--samples", type=int, default=8)
    options = parser.parse_args()
    Qnn(CHIP).start()
    logging.disable(logging.WARNING)

    program = ptekit.export(
        options.model, target=f"qnn:{CHIP}", precision=options.dtype, data=options.tune, cache=False
    )
    seconds = program.report.seconds
    own_seconds = sum(seconds.values()) - seconds["Load"] - seconds["Check"]

    captured = capture(load_model(options.model, dynamic=False))
    module = FlatModule(captured.model).eval()
    samples = [sample.inputs for sample in islice(open_data(options.test, captured), options.samples)]
    expected = [module(*inputs) for inputs in samples]
    start = time.perf_counter()
    dataset = None if options.dtype == "fp16" else open_data(options.tune, captured)
    stock = stock_export(module, list(calibration_inputs(captured.graph, dataset)), options.dtype)
    stock_seconds = time.perf_counter() - start

    print(program.report)
    print(
        f"| {options.model} | {options.dtype} | {sqnr_db(stock, samples, expected):.1f} "
        f"| {sqnr_db(program.buffer, samples, expected):.1f} | {stock_seconds:.0f} "
        f"| {own_seconds:.0f} + {seconds['Check']:.0f} |"
    )


if __name__ == "__main__":
    main()
