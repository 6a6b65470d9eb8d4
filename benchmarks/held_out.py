"""Top-1 of a program for any target on data that had no part in making it, dry runs included."""

import argparse
import time
from dataclasses import replace
from unittest.mock import patch

import ptekit
from ptekit.data import open_data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "target", "tune", "test"):
        parser.add_argument(name)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--samples", type=int, default=700, help="at most as many as the test data has")
    options = parser.parse_args()
    common = {"target": options.target, "precision": options.precision, "data": options.tune, "dry_run": True}
    start = time.perf_counter()
    found = ptekit.export(options.model, **common).report
    print(f"{found}\n{time.perf_counter() - start:.0f} s in all: {found.seconds}\n", flush=True)

    def test_then_tune(data, captured, *_):
        """Calibration reads from the end, and so repeats itself. The check reads from the start."""
        tune, test = open_data(data, captured), open_data(options.test, captured)
        return replace(tune, sources=[*test.sources, *tune.sources])

    with patch("ptekit.pipeline.open_data", test_then_tune):
        check = ptekit.export(options.model, plan=found.plan, check_samples=options.samples, **common).report.check
    own = check.accuracy[0]
    print(f"{own.evidence}, {own.samples} samples: {own.before:.1f} in float, {own.after:.1f}; {check.outputs[0]}")


if __name__ == "__main__":
    main()
