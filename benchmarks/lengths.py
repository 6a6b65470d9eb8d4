"""Time a text model's default file, whose length is dynamic, beside files for fixed lengths."""

import argparse
from dataclasses import replace

import numpy as np
from contenders import milliseconds, on_executorch

import ptekit
from ptekit.models import load_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--length", type=int, action="append", help="default: 32, 128 and 512")
    options = parser.parse_args()
    print("| Model | Precision | Tokens | Fixed ms | Dynamic ms | Ratio |\n|---|---|---|---|---|---|")
    for name in options.models:
        model = load_model(name)
        for precision in ("fp32", "int8-dynamic"):
            settings = {"precision": precision, "check": False, "cache": False}
            dynamic = on_executorch(ptekit.export(model, **settings).buffer)
            for length in options.length or (32, 128, 512):
                inputs = model.preprocess.invent(np.random.default_rng(0), (1, length))
                sized = replace(model, kwargs=dict(zip(model.kwargs, inputs, strict=True)), dynamic_shapes=None)
                fixed = on_executorch(ptekit.export(sized, **settings).buffer)
                one, other = milliseconds({"fixed": fixed, "dynamic": dynamic}, inputs, seconds=2).values()
                print(f"| {name} | {precision} | {length} | {one:.2f} | {other:.2f} | {other / one:.2f} |", flush=True)


if __name__ == "__main__":
    main()
