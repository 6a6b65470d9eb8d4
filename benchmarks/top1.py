"""Measure a classifier's .pte on the stock runtime beside the float timm model. This never imports ptekit."""

import argparse
from pathlib import Path

import timm
import torch
from executorch.runtime import Runtime
from PIL import Image


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("model", help="such as timm/resnet18.a1_in1k")
    parser.add_argument("photos", type=Path, help="a folder whose sub-folders are named by class index")
    options = parser.parse_args()
    model = timm.create_model(f"hf-hub:{options.model}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    program = Runtime.get().load_program(options.file)
    forward = program.load_method("forward")
    hits = []
    for photo in sorted(options.photos.glob("*/*")):
        x = transform(Image.open(photo).convert("RGB"))[None]
        hits.append([int(scores.argmax()) == int(photo.parent.name) for scores in (model(x), forward.execute([x])[0])])
    before, after = 100 * torch.tensor(hits).float().mean(0)
    print(
        f"{options.file.stat().st_size / 1e6:.1f} MB; top-1 on {len(hits)} photos: float {before:.1f}, file {after:.1f}"
    )


if __name__ == "__main__":
    main()
