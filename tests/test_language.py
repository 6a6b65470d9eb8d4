"""Causal language models: the cache, the runner's conventions, the check, quantization and `generate`."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import writers
from support import needs
from tokenizers import Tokenizer, decoders, models

import ptekit
from ptekit.binary import FORWARD
from ptekit.data.text import read
from ptekit.formats.flatbuffer import Record
from ptekit.language.decoding import Sampling
from ptekit.language.text import text_of
from ptekit.precision import Precision
from ptekit.targets.qnn import Qnn
from ptekit.targets.xnnpack import Xnnpack
from ptekit.upstream.runtime import load_method, stock_runtime

PROMPT = "Naïve café ☕"
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps for 12 hours.\n" * 12


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    module = writers.causal(folder, template=writers.TEMPLATE)
    program = ptekit.export(folder, context=80)
    path = program.save(folder / "out" / "chat.pte")
    return SimpleNamespace(folder=folder, module=module, program=program, path=path, loaded=ptekit.load(path))


def tokens_of(text):
    return writers.byte_tokenizer()(text).input_ids


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2", "mpt"])
def test_greedy_text_equals_eagers(kind, tmp_path):
    module = writers.causal(tmp_path, kind)
    program = ptekit.export(tmp_path, target="portable" if kind == "mpt" else None)
    loaded = ptekit.load(program)
    for prompt in (PROMPT, "A"):
        assert loaded.generate(prompt, max_new_tokens=12).tokens == writers.greedy(module, tokens_of(prompt), 12)
    assert any("no cache" in note for note in program.report.notes) == (kind == "mpt")


def test_the_file_follows_the_runners_conventions(chat):
    program = stock_runtime().load_program(chat.program.buffer)
    wanted = {"get_max_seq_len": 80, "get_max_context_len": 80, "get_eos_ids": 0, "enable_dynamic_shape": True}
    assert {name: program.load_method(name).execute([])[0] for name in wanted} == wanted
    forward, tokens = load_method(chat.program.buffer, FORWARD), torch.randint(257, (1, 9))
    expected = chat.module(tokens).logits[:, -1:]
    forward([tokens[:, :4].clone(), torch.arange(4)])
    for positions in (torch.arange(4, 9), torch.tensor([4])):  # Apps pass either.
        torch.testing.assert_close(forward([tokens[:, 4:].clone(), positions])[0], expected, atol=1e-4, rtol=1e-4)
    assert len(chat.program.buffer) < 1.25 * sum(x.nbytes for x in chat.module.parameters())


def test_executorchs_own_runner_writes_the_same_text(tmp_path):
    module = writers.causal(tmp_path)
    module.lm_head.weight.data[95:] = 0  # The runner's callback takes only whole characters, so it keeps to ASCII.
    module.save_pretrained(tmp_path)
    path = ptekit.export(tmp_path).save(tmp_path / "tiny.pte")
    script = (
        "import sys, json, executorch.extension.llm.custom_ops.custom_ops\n"
        "from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner\n"
        "pieces, config = [], GenerationConfig(echo=False, max_new_tokens=10, temperature=0.0)\n"
        "TextLLMRunner(*sys.argv[1:]).generate('Hello', config, pieces.append)\n"
        "print('\\n' + json.dumps(''.join(pieces)), file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script, path, tmp_path / "tiny.tokenizer.json"], capture_output=True)
    assert done.returncode == 0, done.stderr
    expected = writers.byte_tokenizer().decode(writers.greedy(module, tokens_of("Hello"), 10))
    assert json.loads(done.stderr.splitlines()[-1]) == expected and len(expected) == 10


def test_generate_applies_the_template_and_streams_whole_characters(chat):
    pieces = []
    result = chat.loaded.generate(PROMPT, system="Hi", max_new_tokens=20, on_text=pieces.append)
    prompt = tokens_of(f"[system]Hi{writers.END}[user]{PROMPT}{writers.END}[assistant]")
    assert result.tokens == writers.greedy(chat.module, prompt, 20) and result.prompt_tokens == len(prompt)
    assert "".join(pieces) == result.text == writers.byte_tokenizer().decode(result.tokens) and len(pieces) > 2
    assert result.stop == "max_new_tokens" and result.decode_tokens_per_second > 0
    assert chat.loaded.generate(PROMPT, chat=False, max_new_tokens=3).prompt_tokens == len(tokens_of(PROMPT))


def test_generation_stops_at_the_end_token_and_keeps_the_models_own_penalty(tmp_path):
    module = writers.causal(tmp_path)
    module.generation_config.repetition_penalty = 1.8
    module.generation_config.bad_words_ids = [list(writers.greedy(module, [7, 8, 9], 2))]
    free = writers.greedy(module, [7, 8, 9], 12)
    module.generation_config.eos_token_id = [0, free[6]]
    module.save_pretrained(tmp_path)
    result = ptekit.load(ptekit.export(tmp_path, check=False)).generate([7, 8, 9])
    assert (result.tokens, result.stop) == (free[: free.index(free[6]) + 1], "end")


def test_a_long_prompt_is_refused_and_a_full_context_is_named(chat):
    with pytest.raises(ptekit.PtekitError, match=r"80 tokens.*context of 80"):
        chat.loaded.generate("x" * 80, chat=False)
    result = chat.loaded.generate("x" * 77, chat=False)
    assert (result.tokens, result.stop) == (writers.greedy(chat.module, tokens_of("x" * 77), 3), "context")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("caf\udce9", {}, "not valid Unicode"),
        (torch.ones(2, 3, dtype=torch.long), {}, "one row of token ids"),
        (b"abc", {}, "cannot read the prompt"),
        ([1, 2], {"system": "Hi"}, "--system"),
        ("Hi", {"max_new_tokens": 2.5}, "whole number"),
        ("Hi", {"language": "en"}, "--language"),
    ],
)
def test_what_is_no_prompt_is_refused(chat, prompt, options, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        chat.loaded.generate(prompt, **options)


@pytest.mark.parametrize("position", [-1, 79])
def test_a_call_outside_the_cache_is_refused(chat, position):
    with pytest.raises(ptekit.PtekitError, match="within the context of 80"):
        chat.loaded(torch.ones(1, 2, dtype=torch.long), torch.tensor([position]))


def test_a_continuation_keeps_its_first_space(chat):
    tokenizer = Tokenizer(models.WordLevel({"<end>": 0, "▁blue": 1, "▁sky": 2}, "<end>"))
    tokenizer.decoder = decoders.Metaspace()
    spec = chat.loaded.method().metadata.generation.model_copy(update={"tokenizer": tokenizer.to_str()})
    assert text_of(spec, [2, 0], after=[1]) == " sky"


def test_padding_is_no_part_of_the_data(chat):
    spec = chat.loaded.method().metadata.generation
    padded = {"input_ids": torch.tensor([[5, 6, 7, 0], [0, 0, 8, 9]]), "attention_mask": [[1, 1, 1, 0], [0, 0, 1, 1]]}
    for data in (padded, [[5, 6, 7], [8, 9]]):
        assert [x.inputs[0].tolist() for x in read(data, spec, None, ())] == [[[5, 6, 7]], [[8, 9]]]


def test_a_bare_file_with_a_dynamic_rotary_embedding_is_checked_against_its_model(tmp_path):
    writers.causal(tmp_path, num_hidden_layers=1, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert ptekit.check(ptekit.export(tmp_path, bare=True, context=24).save(tmp_path), tmp_path).passed


def test_sampling_is_seeded_and_keeps_to_its_limits(chat):
    first, again, other = (chat.loaded.generate("A", temperature=1, seed=x, max_new_tokens=9).tokens for x in (1, 1, 2))
    assert first == again != other
    scores = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    for limits, allowed in [({}, {0, 1, 2, 3}), ({"top_k": 3}, {1, 2, 3}), ({"top_p": 0.6}, {1, 3})]:
        pick = Sampling(1.0, seed=0, **limits).picker()
        assert {pick(scores) for _ in range(200)} == allowed


def test_the_commands_generate_run_and_check(chat, cli, tmp_path):
    expected = chat.loaded.generate("Hi", max_new_tokens=5)
    done = cli("generate", chat.path, "Hi", "--max-new-tokens", 5, "--json")
    assert tuple(json.loads(done.stdout)["tokens"]) == expected.tokens and "tokens/s" in done.stderr
    assert ptekit.check(chat.path).inputs_run == chat.program.report.check.inputs_run
    assert ptekit.check(chat.path, chat.folder).passed
    writers.causal(tmp_path, rms_norm_eps=0.01)
    with pytest.raises(ptekit.CheckError, match="Against the eager model"):
        ptekit.check(chat.path, tmp_path)


@dataclass(frozen=True)
class Forgetful(Xnnpack):
    fault: str = ""

    def open(self, binary, method):
        forward, calls = super().open(binary, method), []

        def run(inputs):
            tokens, positions = inputs
            calls.append(start := int(positions[0]))
            is_hit = start == 79 if self.fault == "last slot" else calls.count(0) > 1
            return forward([tokens, positions + (-1 if start else 1) * is_hit])

        return run


@pytest.mark.parametrize(
    ("fault", "precision", "message"),
    [
        ("last slot", "fp32", "position 79"),
        ("no reset", "fp32", "second prompt"),
        ("no reset", "int4", "second prompt"),
    ],
)
def test_the_check_reaches_the_last_slot_and_a_second_prompt(chat, fault, precision, message):
    with pytest.raises(ptekit.CheckError, match=message):
        ptekit.export(chat.folder, target=Forgetful(fault=fault), precision=precision, context=80, data="random")


def test_int4_meets_its_budget_by_widening_and_a_plan_replays(tmp_path):
    module = writers.causal(tmp_path, vocab_size=2048, initializer_range=0.1)
    options = {"precision": "int4", "context": 64, "check_samples": 256}
    narrow, searched = (ptekit.export(tmp_path, **options, max_drop=budget) for budget in (100, 0.5))
    (lifted,), (held,) = narrow.report.check.accuracy, searched.report.check.accuracy
    assert not narrow.plan.widen and searched.plan.widen and held.drop < 0.5 < lifted.drop
    assert held.metric == "estimated perplexity"
    # At four and a half bits, with no room for a second copy of the tied table.
    assert (
        len(narrow.buffer) < sum(x.numel() for x in module.parameters()) * 4.5 / 8 + module.lm_head.weight.numel() / 2
    )
    offsets = [segment.number(0, "Q") for segment in Record(narrow.buffer).items(4)]
    assert len(offsets) > 9 and offsets == sorted(offsets)  # As the schema asks of the segments.
    assert ptekit.export(tmp_path, plan=searched.plan, check=False).buffer == searched.buffer


def test_perplexity_is_that_of_the_data_and_its_budget_refuses(chat, tmp_path):
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + TEXT[:70].replace("\n", "\r\n").encode())
    program = ptekit.export(chat.folder, precision="int8-dynamic", data=tmp_path / "text.txt")
    ids = torch.tensor([tokens_of(TEXT[:70])])
    (accuracy,) = program.report.check.accuracy
    assert accuracy.before == pytest.approx(math.exp(chat.module(ids, labels=ids).loss.item()), rel=1e-3)
    assert accuracy.max_drop == 5 and "perplexity" in str(program.report)
    plan = program.plan.model_copy(update={"precision": Precision.INT4})
    with pytest.raises(ptekit.CheckError, match=r"int4 raises estimated perplexity by .*budget: 0.1%(.|\n)*--max-drop"):
        ptekit.export(chat.folder, plan=plan, max_drop=0.1)


def test_a_loaded_model_needs_no_folder_and_is_left_as_it_was(chat):
    module = type(chat.module)(chat.module.config).train()
    module.name_or_path, before = "", dict(vars(module.config))
    loaded = ptekit.load(ptekit.export(module, context=16))
    assert module.training and vars(module.config) == before and not module.lm_head._forward_pre_hooks
    assert loaded.generate([5, 6], max_new_tokens=6).tokens == writers.greedy(module.eval(), [5, 6], 6)
    with pytest.raises(ptekit.PtekitError, match="no tokenizer"):
        loaded.generate("Hi")


def test_a_shape_asks_for_one_pass_with_no_cache(chat):
    program = ptekit.export(chat.folder, shapes="1x6", check=False)
    assert ptekit.load(program)(*torch.ones(2, 1, 6, dtype=torch.long)).logits.shape == (1, 6, 257)
    with pytest.raises(ptekit.PtekitError, match="does not write text"):
        ptekit.load(program).generate("Hi")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 97}, "can serve 96 positions"),
        ({"context": 0}, "at least 8"),
        ({"context": 16, "shapes": "1x6"}, "--context is for"),
        ({"precision": "int4", "data": [torch.tensor([1, 300])]}, "token ids below 257"),
    ],
)
def test_what_cannot_generate_is_refused(chat, options, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.export(chat.folder, **options)


@needs(Qnn())
def test_on_qnn_a_decoder_takes_one_token_at_a_time(tmp_path):
    module = writers.causal(tmp_path, num_hidden_layers=1)
    program = ptekit.export(tmp_path, target="qnn:SM8650", context=8)
    assert program.report.evidence == "emulated" and program.report.delegation.cpu_work < 0.1
    assert ptekit.load(program).generate([7, 8, 9]).tokens == writers.greedy(module, [7, 8, 9], 5)
