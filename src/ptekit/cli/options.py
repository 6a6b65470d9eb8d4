"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

MODELS = "A Hugging Face id or folder, torchvision:NAME, example:NAME, file.py:factory or a .pt2 file."
File = Annotated[Path, typer.Argument(help="A .pte file.")]
Method = Annotated[str | None, typer.Option(help="One of the program's methods.  [default: forward]")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and progress on stderr.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show other libraries' logs, and tracebacks.")]
Data = Annotated[
    str | None, typer.Option(help="A folder of images or audio, a text, a table of sentences, an .npz, or 'random'.")
]
TextColumn = Annotated[list[str] | None, typer.Option(help="The table's text column. Give it twice for pairs.")]
LabelColumn = Annotated[str | None, typer.Option(help="The table's label column.")]
Weights = Annotated[str | None, typer.Option(help="A state dict or safetensors file to load strictly, or 'random'.")]
MaxDrop = Annotated[
    float | None,
    typer.Option(help="What quantization may cost.  [default: 1 point of the task's metric, or 5% of perplexity]"),
]
MinSqnr = Annotated[
    float | None, typer.Option(help="The least SQNR in dB.  [default: fp32 50, tf32 and fp16 30, else 20]")
]
CheckSamples = Annotated[
    int | None, typer.Option(help="How many samples to run through the file.  [default: by target]")
]
