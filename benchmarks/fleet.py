"""A build against the same exports as separate commands, and on a Ray cluster on loopback. All caches start empty."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

MODELS = ["timm/resnet18.a1_in1k", "timm/mobilenetv2_100.ra_in1k", "timm/regnety_002.pycls_in1k"]
TARGETS = ["xnnpack", "qnn:SM8650", "qnn:SM8750", "openvino"]


def timed(label, commands):
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        for command in commands:
            line = [sys.executable, "-m", "ptekit", *map(str, command)]
            done = subprocess.run(line, env=os.environ | {"PTEKIT_CACHE": cache}, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stdout + done.stderr)
        seconds = time.perf_counter() - start
    print(f"{label}: {seconds:.0f} s", flush=True)
    return seconds


def build(folder, name, arguments, *options):
    table = {"models": arguments.models, "targets": arguments.targets, "precision": "int8", "data": str(arguments.data)}
    file = folder / f"{name}.toml"
    file.write_text(f'output = "{name}"\n[[export]]\n' + "".join(f"{k} = {json.dumps(x)}\n" for k, x in table.items()))
    seconds = timed(name, [["build", file, *options]])
    return seconds, json.loads((folder / name / "ptekit-manifest.json").read_text())["exports"]


def on_ray(folder, arguments):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    cluster = ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=1 << 30)
    try:
        return build(folder, "ray", arguments, "--ray", cluster.address_info["address"])[1]
    finally:
        ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        seconds, here = build(folder := Path(name), "local", arguments)
        pairs = product(arguments.models, arguments.targets)
        commands = [["export", m, "-t", t, "-p", "int8", "--data", arguments.data, "-o", folder] for m, t in pairs]
        print(f"The build is {timed('separate', commands) / seconds:.2f}x as fast.", flush=True)
        build(folder, "local", arguments)
        for ours, theirs in zip(here, on_ray(folder, arguments), strict=True):
            files = [entry["files"][f"{entry['name']}.pte"] for entry in (ours, theirs)]
            same = {"bytes": files[0] == files[1], **{key: ours[key] == theirs[key] for key in ("accuracy", "sqnr_db")}}
            print(f"{ours['name']}: {ours['seconds']} s; the same on Ray: {same}")


if __name__ == "__main__":
    main()
