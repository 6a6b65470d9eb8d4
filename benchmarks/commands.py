"""Time each command, from its start to its exit, and each function once its imports are done."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL, LARGE, WRITER = "timm/mobilenetv4_conv_small.e2400_r224_in1k", "FacebookAI/roberta-base", "distilbert/distilgpt2"


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def command(*arguments):
    line = [sys.executable, "-m", "ptekit", *map(str, arguments)]
    return seconds(subprocess.run, line, check=True, capture_output=True)


def rows(model, file):
    import ptekit

    yield "export", command("export", model, "-o", file), seconds(ptekit.export, model, cache=False)
    yield "export, cached", command("export", model, "-o", file), seconds(ptekit.export, model)
    yield "inspect", command("inspect", file), seconds(ptekit.inspect, file)
    yield "run", command("run", file), seconds(lambda: (own := ptekit.load(file).method()).run(own.example()))
    yield "check", command("check", file), seconds(ptekit.check, file)
    yield "profile", command("profile", file), seconds(ptekit.profile, file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, LARGE])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PTEKIT_CACHE"], file = folder, Path(folder, "model.pte")
        print(*(f"{name}: {command(name):.2f} s" for name in ("--help", "targets")), sep="\n")
        import ptekit

        for model in (models := parser.parse_args().models):
            ptekit.export(model, check=False, cache=False)  # Downloads and imports.
            for name, whole, inner in rows(model, file):
                print(f"{model}, {name}: {whole:.2f} s as a command, {inner:.2f} s in Python", flush=True)
        if models == [SMALL, LARGE]:
            command("export", WRITER, "-p", "int8-dynamic", "--context", 128, "--max-drop", 100, "-o", file)
            whole = command("generate", file, "Once upon", "--max-new-tokens", 32)
            inner = seconds(lambda: ptekit.load(file).generate("Once upon", max_new_tokens=32))
            print(f"{WRITER}, generate: {whole:.2f} s as a command, {inner:.2f} s in Python")


if __name__ == "__main__":
    main()
