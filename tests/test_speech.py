"""Encoder-decoder and CTC models, and the word error rate."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import writers
from hypothesis import given
from hypothesis import strategies as st

import ptekit
from ptekit.data.transcripts import transcripts
from ptekit.evidence import Evidence
from ptekit.language.decoding import opening
from ptekit.models import load_model
from ptekit.preprocess import ProcessorRecipe
from ptekit.signature import TensorSpec
from ptekit.verify.text_metrics import WordErrors


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    module = writers.whisper(folder)
    path = ptekit.export(folder).save(folder / "tiny.pte")
    return SimpleNamespace(folder=folder, module=module, path=path, loaded=ptekit.load(path))


def test_t5_answers_as_eager_does_and_encodes_once(tmp_path):
    module = writers.t5(tmp_path)
    program = ptekit.export(tmp_path)
    loaded, answers = ptekit.load(path := program.save(tmp_path)), set()
    for source in ("A rather long sentence to start with.", "x", "Short one"):
        answers.add(tokens := loaded.generate(source, max_new_tokens=10).tokens)
        assert tokens == writers.greedy(module, writers.byte_tokenizer()(source).input_ids, 10)
    assert len(answers) > 1 and program.report.inputs[:2] == (
        "forward(tokens: int64[1, 1..40])",
        "forward(positions: int64[1..40])",
    )
    assert ptekit.check(path).methods.keys() == {"encode", "forward"}
    with pytest.raises(ptekit.PtekitError, match="41 tokens"):
        loaded.generate("x" * 41)


@pytest.mark.parametrize("language", [None, "de"])
def test_whispers_transcript_equals_eagers(whisper, tmp_path, language):
    sound = writers.record(tmp_path / "a.wav", 1.5)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(whisper.folder)
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    expected = whisper.module.generate(features, language=language, task="transcribe", max_new_tokens=12)[0].tolist()
    assert list(whisper.loaded.generate(tmp_path / "a.wav", language=language, max_new_tokens=12).tokens) == expected


def test_pcm_and_channels_give_what_floats_do(whisper, tmp_path):
    sound = writers.record(tmp_path / "a.wav", 1)
    pcm = np.round(sound * 2**31).astype(np.int32)
    forms = (sound, pcm, torch.from_numpy(sound), np.stack([pcm, pcm], 1), sound.tolist())
    assert len({whisper.loaded.generate(x, max_new_tokens=8).tokens for x in forms}) == 1


def test_whisper_keeps_the_language_and_task_that_it_is_set_to(tmp_path):
    module = writers.whisper(tmp_path)
    module.generation_config.task_to_id["translate"] = 5
    module.generation_config.language, module.generation_config.task = "german", "translate"
    module.save_pretrained(tmp_path)
    spec = load_model(tmp_path, generates=True)["forward"].language.spec
    assert opening(SimpleNamespace(spec=spec, encode=id), None) == [1, 3, 5, 256]


def test_a_long_recording_is_heard_to_its_end(whisper, tmp_path, cli):
    writers.record(tmp_path / "long.flac", 5, rate=44_100, channels=2)
    (result,) = json.loads(cli("run", whisper.path, "long.flac", "--json").stdout)["results"]
    assert result["prompt_tokens"] >= 3 * 4 and len(result["tokens"]) > 24


@given(st.integers(1, 5000), st.integers(40, 900))
def test_windows_fit_and_leave_nothing_out(length, longest):
    recipe = ProcessorRecipe(class_name="", config={"sampling_rate": 200}, input_name="x")
    sound = np.random.default_rng(length).standard_normal(length).astype(np.float32)
    parts = list(recipe.windows(sound, TensorSpec(name="x", dtype="float32", shape=(1, longest))))
    assert all(0 < len(part) <= longest for part in parts) and np.array_equal(np.concatenate(parts), sound)


def test_quantized_whisper_is_judged_by_its_word_error_rate(whisper, tmp_path):
    for name, seconds in (("a", 1), ("b", 1.8)):
        writers.record(tmp_path / f"{name}.wav", seconds)
        (tmp_path / f"{name}.txt").write_text("what was said")
    program = ptekit.export(whisper.folder, precision="int4", data=tmp_path, max_drop=1000)
    (accuracy,) = program.report.check.accuracy
    assert (accuracy.metric, accuracy.samples, accuracy.labelled) == ("word error rate", 2, True)


def test_a_ctc_model_transcribes_at_any_rate(tmp_path):
    module = writers.wav2vec2(folder := tmp_path / "model")
    (data := tmp_path / "data").mkdir()
    sound = writers.record(data / "mono.wav", 3)
    writers.record(data / "stereo.wav", 3, rate=48_000, channels=2)
    processor = transformers.Wav2Vec2Processor.from_pretrained(folder)
    scores = module(processor(sound, sampling_rate=16_000, return_tensors="pt").input_values).logits
    expected = " ".join(processor.batch_decode(scores.argmax(-1))[0].split())
    path = ptekit.export(folder).save(tmp_path)
    assert {ptekit.load(path).generate(file).text for file in data.iterdir()} == {expected} and len(expected) > 3
    (data / "metadata.csv").write_text(f"file_name,transcription\nmono.wav,{expected}\nstereo.wav,{expected}")
    (accuracy,) = ptekit.check(path, folder, data=data).accuracy
    assert (accuracy.metric, accuracy.before, accuracy.after) == ("word error rate", 0, 0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffHello there\r\n"),
        ("7-1.trans.txt", "other NO\n\na Hello there\n"),
        ("Metadata.CSV", "File_Name;Text\n\na.flac;Hello there\n"),
        ("metadata.jsonl", '{"file_name": "a.flac", "transcription": "Hello there"}\n'),
    ],
)
def test_transcripts_are_found_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert transcripts(tmp_path, [tmp_path / "a.flac", tmp_path / "b.flac"]) == {tmp_path / "a.flac": "Hello there"}


@pytest.mark.parametrize(
    ("said", "heard", "rate"), [("काम किताब", "काम कातिब", 50), ("今日は晴れ。", "今日は雨れ", 20)]
)
def test_other_scripts_keep_their_marks_and_count_by_word_or_character(said, heard, rate):
    (errors := WordErrors()).add(said, said, heard)
    assert errors.result(Evidence.RAN, 1.0).after == rate


def test_word_errors_count_edits_and_ignore_case_and_punctuation():
    errors = WordErrors()
    errors.add("IT'S A FINE DAY", "It's a fine day.", "its fine day today")
    errors.add("one two three four", "one too three four", "one too three four")
    result = errors.result(Evidence.RAN, 1.0)
    assert (result.before, result.after, result.drop) == (12.5, 37.5, 25)
    assert result.drop_interval[0] < 25 < result.drop_interval[1]
