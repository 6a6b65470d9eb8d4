"""Static int8 on XNNPACK: the stock flow's and ptekit's loss of top-1 on held-out data, and their files' speed."""

import argparse
import logging
import statistics
import warnings
from pathlib import Path

import torch
from contenders import milliseconds, on_executorch, stock_bytes
from workloads import FirstOutput

import ptekit
from ptekit.capture import capture
from ptekit.data import open_data
from ptekit.models import load_model
from ptekit.quantize import calibration_inputs
from ptekit.repair.objective import smooth_drop

MODELS = [
    "timm/resnet18.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "google/vit-base-patch16-224",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]


def losses(expected, actual, labels):
    """In points: by the labels, by the report's estimate without them, and by the search's smooth estimate."""
    picks = torch.stack([expected.argmax(1), actual.argmax(1)], 1)
    hits, chances = (picks == labels[:, None]).float().mean(0), expected.softmax(1).gather(1, picks).mean(0)
    return 100 * float(hits[0] - hits[1]), 100 * float(chances[0] - chances[1]), smooth_drop(expected, actual)


def compare(name, data):
    model = load_model(name, dynamic=False)
    captured, module = capture(model), FirstOutput(model.module, list(model.kwargs)).eval()
    pattern = "sentences/{}.tsv" if model.preprocess.medium == "text" else "photos/{}"
    tune, test = (data / pattern.format(part) for part in ("tune", "test"))
    program = ptekit.export(model, precision="int8", data=tune, cache=False)
    files = {
        "stock": stock_bytes(module, list(calibration_inputs(captured.graph, open_data(tune, captured))), "int8"),
        "ptekit": program.buffer,
        "fp32": ptekit.export(model, check=False, cache=False).buffer,
    }
    runners = {flow: on_executorch(pte) for flow, pte in files.items()}
    scores, labels = {"eager": [], "stock": [], "ptekit": []}, []
    for sample in open_data(test, captured):
        labels += sample.labels
        for flow, own in scores.items():
            own.append(module(*sample.inputs) if flow == "eager" else runners[flow](sample.inputs).clone())
    scores, labels = {flow: torch.cat(own) for flow, own in scores.items()}, torch.tensor(labels)
    ms, seconds = milliseconds(runners, captured.graph.example), program.report.seconds
    top1 = 100 * float((scores["eager"].argmax(1) == labels).float().mean())
    for flow in ("stock", "ptekit"):
        lost = " | ".join(f"{x:.1f}" for x in losses(scores["eager"], scores[flow], labels))
        search = f"{seconds['Quantize'] + seconds['Search']:.0f}" if flow == "ptekit" else ""
        figures = f"{ms[flow]:.2f} | {ms['fp32']:.2f} | {len(files[flow]) / 1e6:.1f} | {search}"
        print(f"| {name} | {top1:.1f} | {flow} | {lost} | {figures} |", flush=True)
    return ms["ptekit"] / ms["stock"]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds photos/{tune,test}/CLASS/ and sentences/{tune,test}.tsv")
    parser.add_argument("models", nargs="*", default=MODELS, help="classifiers, named as for ptekit export")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Model | Float top-1 | Flow | Loss | Estimated | Smooth estimate | ms | fp32 ms | MB | Search s |")
    print("|---|---|---|---|---|---|---|---|---|---|")
    ratios = [compare(name, options.data) for name in options.models]
    print(f"\nptekit's files take {statistics.geometric_mean(ratios):.2f}x the time of stock's (geometric mean)")


if __name__ == "__main__":
    main()
