"""Whether pretrained models' float32 files write what eager does: language_equality.py RECORDING..."""

import sys

import soundfile
import torch
import transformers

import ptekit

PROMPTS = ["Why is the sky blue?", "translate English to German: The old house by the river was sold to"]
NEW_TOKENS = 64


def texts(name: str, auto) -> list[tuple[str, str]]:
    module, tokenizer = (
        auto.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    loaded, pairs = ptekit.load(ptekit.export(name)), []
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = (
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            if tokenizer.chat_template
            else tokenizer(prompt, return_tensors="pt")
        )
        written = module.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
        new = written if module.config.is_encoder_decoder else written[inputs["input_ids"].shape[1] :]
        pairs.append(
            (tokenizer.decode(new, skip_special_tokens=True), loaded.generate(prompt, max_new_tokens=NEW_TOKENS).text)
        )
    return pairs


def transcripts(name: str, recordings: list[str]) -> list[tuple[str, str]]:
    eager = transformers.pipeline("automatic-speech-recognition", name, dtype=torch.float32)
    options = {"generate_kwargs": {"num_beams": 1}} if eager.model.can_generate() else {}
    loaded = ptekit.load(ptekit.export(name))
    return [
        (eager(soundfile.read(file, dtype="float32")[0], **options)["text"].strip(), loaded.generate(file).text)
        for file in recordings
    ]


if __name__ == "__main__":
    causal, with_encoder = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM
    for compare, name, argument in [
        (texts, "HuggingFaceTB/SmolLM2-135M-Instruct", causal),
        (texts, "distilbert/distilgpt2", causal),
        (texts, "EleutherAI/pythia-70m", causal),
        (texts, "google-t5/t5-small", with_encoder),
        (texts, "google/flan-t5-small", with_encoder),
        (transcripts, "openai/whisper-tiny", sys.argv[1:]),
        (transcripts, "facebook/wav2vec2-base-960h", sys.argv[1:]),
    ]:
        try:
            for eager, own in compare(name, argument):
                print(name, "equal:" if eager == own else f"DIFFERENT from {eager!r}:", repr(own[:70]), flush=True)
        except ptekit.PtekitError as error:
            print(name, "refused:", error, flush=True)
