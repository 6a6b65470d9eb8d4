"""Tiny, untrained models that write text, saved as people save them."""

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}[assistant]"
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 96}
CAUSAL = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 96},
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma2": _GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "mpt": {"d_model": 64, "n_layers": 1, "n_heads": 4, "max_seq_len": 32},
}


def byte_tokenizer(**options):
    """A token for each byte, so that a character may span several."""
    vocabulary = {token: index for index, token in enumerate([END, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, **options)


def _saved(auto, folder, kind, companion, settings):
    torch.manual_seed(0)
    ids = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    module = auto.from_config(transformers.AutoConfig.for_model(kind, **ids | settings)).eval()
    for part in (module, *companion):
        part.save_pretrained(folder)
    return module


def causal(folder, kind="llama", *, template=None, **settings):
    settings = {"initializer_range": 0.15} | CAUSAL[kind] | settings
    return _saved(transformers.AutoModelForCausalLM, folder, kind, [byte_tokenizer(chat_template=template)], settings)


def t5(folder):
    settings = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    module = _saved(transformers.AutoModelForSeq2SeqLM, folder, "t5", [byte_tokenizer(model_max_length=40)], settings)
    for name, weight in module.decoder.block.named_parameters():  # Or it would only repeat its last token.
        weight.data *= 6 if name.endswith(("o.weight", "bias.weight")) else 1
    module.save_pretrained(folder)
    return module


def whisper(folder):
    """It hears two seconds at a time, and knows two languages."""
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    settings = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in halves.items()}
    settings |= {"d_model": 64, "max_source_positions": 100, "max_target_positions": 24, "init_std": 0.3}
    settings |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
    companions = byte_tokenizer(), transformers.WhisperFeatureExtractor(chunk_length=2)
    module = _saved(transformers.AutoModelForSpeechSeq2Seq, folder, "whisper", companions, settings)
    module.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=0,
        pad_token_id=0,
        is_multilingual=True,
        lang_to_id={"<|en|>": 2, "<|de|>": 3},
        task_to_id={"transcribe": 4},
        no_timestamps_token_id=256,
        suppress_tokens=[1, 2, 3, 4, 256],
        begin_suppress_tokens=[0],
        max_length=24,
    )
    module.save_pretrained(folder)
    return module


def wav2vec2(folder):
    folder.mkdir(exist_ok=True)
    (vocabulary := folder / "vocab.json").write_text('{"<pad>": 0, "|": 1, "A": 2, "B": 3, "C": 4, "<unk>": 5}')
    companions = transformers.Wav2Vec2CTCTokenizer(vocabulary), transformers.Wav2Vec2FeatureExtractor()
    convolutions = {"conv_dim": (8, 8), "conv_stride": (40, 40), "conv_kernel": (40, 40), "num_conv_pos_embeddings": 4}
    settings = _SIZES | convolutions | {"num_hidden_layers": 1, "vocab_size": 6, "initializer_range": 0.3}
    return _saved(transformers.AutoModelForCTC, folder, "wav2vec2", companions, settings)


def record(path, seconds, rate=16_000, channels=1):
    """A rising tone in syllables, the same at any rate."""
    time = np.arange(int(seconds * rate)) / rate
    sound = 0.3 * np.sin(2 * np.pi * (200 + 40 * time) * time) * np.sin(7 * time) ** 2
    soundfile.write(path, np.tile(sound[:, None], channels), rate, subtype="FLOAT" if path.suffix == ".wav" else None)
    return sound.astype(np.float32)


def greedy(module, tokens, count):
    written = module.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False, attention_mask=None)
    return tuple(written[0, 1 if module.config.is_encoder_decoder else len(tokens) :].tolist())
