"""`ptekit generate`: the text on stdout as it comes, and its speed on stderr."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ptekit.cli.output import Output
from ptekit.isolation import undisturbed_process
from ptekit.language.generate import Generated
from ptekit.runtime.loaded import load

STOPS = {
    "end": "The text is complete.",
    "max_new_tokens": "The text stops at the most new tokens. 'ptekit generate --max-new-tokens' allows more.",
    "context": "The text stops because the context is full. Export with a larger --context for more.",
}


def generate_text(file: Path, prompt: str, options: Mapping[str, Any], out: Output, *, verbose: bool) -> None:
    with undisturbed_process(verbose=verbose):
        result = load(file).generate(prompt, **options, on_text=out.stream)
    out.close_stream({"file": str(file), **result.to_dict()}, _summary(result))


def _summary(result: Generated) -> str:
    parts = [
        (f"Prompt: {result.prompt_tokens} tokens", result.prefill_tokens_per_second),
        (f"Answer: {len(result.tokens)} tokens", result.decode_tokens_per_second),
    ]
    return " ".join([*(f"{what}, {speed:.0f} tokens/s." for what, speed in parts if speed), STOPS[result.stop]])
