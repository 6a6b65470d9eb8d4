"""Export a tiny, untrained model of each architecture that writes text, and compare its greedy tokens with eager's."""

import sys
import tempfile

import torch
import transformers

import ptekit

CAUSAL = """apertus arcee biogpt bloom codegen cohere cohere2 ernie4_5 exaone4 falcon gemma gemma2 gemma3_text glm4 gpt2
gpt_bigcode gpt_neo gpt_neox gptj granite helium lfm2 llama mamba mistral mixtral mpt nemotron olmo olmo2 opt persimmon
phi phi3 qwen2 qwen3 smollm3 stablelm starcoder2 xglm"""
WITH_ENCODER = "bart blenderbot m2m_100 marian mbart mt5 pegasus t5 umt5"
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 96),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    **dict.fromkeys(["initializer_range", "init_std"], 0.15),
    **dict.fromkeys(["vocab_size", "decoder_vocab_size"], 128),
    "num_key_value_heads": 2,
    "head_dim": 16,
    "d_kv": 16,
    "rotary_dim": 8,
    "max_position_embeddings": 64,
    "sliding_window": 6,
    "forced_eos_token_id": None,
    "pad_token_id": 0,
}
PARTICULAR = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "m2m_100": {"pad_token_id": 4},  # Its positions skip padding, so no token of the text may be that.
    "gpt_bigcode": {"num_key_value_heads": 1},
    "t5": {"decoder_start_token_id": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def trial(kind: str, precision: str) -> str:
    default = transformers.AutoConfig.for_model(kind)
    derived = {name for name, value in vars(type(default)).items() if isinstance(value, property)}
    sizes = {name: value for name, value in SIZES.items() if hasattr(default, name) and name not in derived}
    config = transformers.AutoConfig.for_model(kind, **sizes | PARTICULAR.get(kind, {}))
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    module = auto.from_config(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        if config.is_encoder_decoder:
            words = {word: index for index, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the"])}
            transformers.BertTokenizer(vocab=words, model_max_length=32).save_pretrained(folder)
        program = ptekit.export(folder, precision=precision, context=40, max_drop=1e9, check_samples=16, cache=False)
    prompt = [5, 9, 33, 17, 80]
    written = module.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, num_beams=1)[0].tolist()
    own = list(ptekit.load(program).generate(prompt, max_new_tokens=12).tokens)
    verdict = "checked" if precision != "fp32" else "equal" if own == written[-len(own) :] else "DIFFERENT"
    return verdict + ", with no cache" * any("no cache" in note for note in program.report.notes)


if __name__ == "__main__":
    precision, *kinds = sys.argv[1:] or ["fp32"]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for kind in kinds or [*CAUSAL.split(), *WITH_ENCODER.split()]:
        try:
            outcome = trial(kind, precision)
        except ptekit.PtekitError as error:
            outcome = f"refused: {' '.join(str(error).split())[:300]}"
        print(f"{kind:<14}{outcome}", flush=True)
