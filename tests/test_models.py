import json
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import mlp
from torch.export import Dim

import ptekit
from ptekit.models import load_model
from ptekit.models.shapes import parse_shapes
from ptekit.preprocess import ImageRecipe
from ptekit.signature import TensorSpec
from ptekit.tensors import tensors_in

FACTORY = """
import torch, ptekit
from neighbour_of_net import WIDTH

def bare():
    return torch.nn.Linear(WIDTH, 2)

def with_args():
    return bare(), (torch.randn(3, WIDTH),)

def whole():
    return ptekit.Model(bare(), kwargs={"input": torch.randn(1, WIDTH)}, labels=["no", "yes"])

def broken():
    return 1 / 0
"""


@pytest.fixture
def net(tmp_path):
    (tmp_path / "neighbour_of_net.py").write_text("WIDTH = 4")
    (tmp_path / "net.py").write_text(FACTORY)
    return tmp_path / "net.py"


def picture(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def spec_of(*shape):
    return TensorSpec(name="x", dtype="float32", shape=shape)


@pytest.mark.parametrize(
    ("factory", "shapes", "inputs"),
    [("bare", "1..8x4", "[1..8, 4]"), ("with_args", (), "[3, 4]"), ("whole", "input=2,4", "[2, 4]")],
)
def test_factories(net, factory, shapes, inputs):
    program = ptekit.export(f"{net}:{factory}", shapes=shapes)
    assert program.report.inputs == (f"input: float32{inputs}",)
    assert program.save(net.parent).name == f"{factory}.pte"
    assert str(net.parent).encode() not in program.buffer


@pytest.mark.parametrize(
    ("suffix", "message"),
    [(":bare", "--shape"), (":whol", "Nearest: whole"), (":broken", r"net\.py:\d+: return 1 / 0")],
)
def test_factory_faults(net, suffix, message):
    with pytest.raises(ptekit.PtekitError, match=message):
        ptekit.export(f"{net}{suffix}")


@pytest.mark.parametrize(("name", "save"), [("w.pt", torch.save), ("w.safetensors", safetensors.torch.save_file)])
def test_weights_load_strictly(net, name, save):
    path = net.parent / name
    save({"weight": torch.ones(2, 4), "bias": torch.zeros(2)}, path)
    assert load_model(f"{net}:bare", weights=path).module(torch.ones(4)).tolist() == [4, 4]
    save({"weight": torch.ones(2, 4)}, path)
    with pytest.raises(ptekit.PtekitError, match="bias"):
        load_model(f"{net}:bare", weights=path)


def test_an_exported_program_keeps_its_dynamic_shapes(tmp_path):
    module, x = mlp(), torch.randn(7, 16)
    exported = torch.export.export(module, (), {"input": torch.randn(2, 16)}, dynamic_shapes=({0: Dim("n", max=7)},))
    torch.export.save(exported, tmp_path / "m.pt2")
    for source in (exported, tmp_path / "m.pt2"):
        torch.testing.assert_close(ptekit.load(ptekit.export(source).buffer)(input=x), module(x))


def test_executorchs_examples():
    assert ptekit.export("example:add_mul").report.model == "example:add_mul"


@pytest.mark.parametrize("name", ["example:mv2", "example:mv3", "example:dl3", "example:ic3", "torchvision:mnasnet0_5"])
def test_random_weights_need_no_download_and_give_outputs_that_float16_can_hold(name, monkeypatch):
    monkeypatch.setattr("torch.hub.download_url_to_file", None)
    monkeypatch.setattr("torch.hub.get_dir", None)
    with torch.no_grad():
        model = load_model(name, weights="random")
        assert 1e-3 < tensors_in(model.module.eval()(*model.args))[0].std() < 1e3


def test_random_weights_are_the_same_each_time():
    first, second = (load_model("example:resnet8", weights="random").module.state_dict() for _ in range(2))
    torch.testing.assert_close(first, second)


def test_an_example_names_the_package_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchsr", None)
    with pytest.raises(ptekit.PtekitError, match="needs the Python module torchsr"):
        ptekit.export("example:edsr")


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("example:lineer", "example:linear"),
        ("torchvision:resnet81", "torchvision:resnet"),
        ("timm/resnet18.a1_in1", "timm/resnet18.a1_in1k"),
        ("resnet18", "torchvision:resnet18"),
    ],
)
def test_an_unknown_model_names_the_nearest(name, nearest, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ptekit.PtekitError, match=f"Nearest: .*{nearest}"):
        load_model(name)


def test_torchvision_brings_its_own_preprocessing_and_labels():
    from torchvision.models import SqueezeNet1_1_Weights

    model, image = load_model("torchvision:squeezenet1_1", weights="random"), picture(333, 280)
    expected = SqueezeNet1_1_Weights.DEFAULT.transforms()(image)
    torch.testing.assert_close(model.preprocess.prepare(image, spec_of(1, 3, 224, 224))[0][0], expected)
    assert model.labels[1] == "goldfish" and model.notes


@given(st.integers(5, 90), st.integers(5, 90), st.sampled_from([0.875, 0.9, 0.95, 1.0]), st.booleans())
def test_the_image_recipe_equals_timms_transform(width, height, crop_share, keeps_aspect):
    from timm.data import create_transform

    common = {"interpolation": "bicubic", "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    theirs = create_transform(
        (3, 32, 32), crop_pct=crop_share, crop_mode="center" if keeps_aspect else "squash", **common
    )
    ours = ImageRecipe(size=(32, 32), crop_share=crop_share, keeps_aspect=keeps_aspect, **common)
    image = picture(width, height)
    torch.testing.assert_close(ours.prepare(image, spec_of(1, 3, 32, 32))[0][0], theirs(image))


def test_a_timm_folder(image_model):
    model = load_model(image_model)
    assert (model.name, model.labels, model.args[0].shape) == ("tiny-net", ("red", "green", "blue"), (1, 3, 32, 32))


def test_text_takes_any_length_up_to_the_limit(text_model):
    import transformers

    program = ptekit.export(text_model)
    assert program.report.inputs[0] == "input_ids: int64[1, 1..24]"
    loaded, module = ptekit.load(program.buffer).method(), load_model(text_model).module
    for texts in (["good"], ["the film was good " * 5], ["it is dull", "a great film"]):
        theirs = transformers.AutoTokenizer.from_pretrained(text_model)(*texts, return_tensors="pt")
        ours = loaded.metadata.preprocess.prepare(texts, loaded.inputs[0])
        torch.testing.assert_close(ours, tuple(theirs[spec.name] for spec in loaded.inputs))
        torch.testing.assert_close(loaded(**theirs).logits, module(**theirs).logits)
    with pytest.raises(ptekit.PtekitError, match="32 tokens"):
        loaded.metadata.preprocess.prepare("good " * 30, loaded.inputs[0])


def test_a_transformers_image_processor_travels_in_the_file(tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8)
    processor.save_pretrained(tmp_path)
    loaded, image = ptekit.load(ptekit.export(tmp_path).buffer).method(), picture(70, 50)
    (ours,) = loaded.metadata.preprocess.prepare(image, loaded.inputs[0])
    torch.testing.assert_close(ours, processor(image, return_tensors="pt").pixel_values)


def test_audio_is_resampled_and_never_silently_cut(tmp_path):
    import transformers

    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 1}
    config = transformers.WhisperConfig(**sizes, decoder_attention_heads=1, max_source_positions=50)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert "encoder" in model.notes[0]

    def features(rate, seconds):
        tone = np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)
        soundfile.write(tmp_path / "a.wav", np.stack([tone, tone], axis=1) / 2, rate)
        return model.preprocess.prepare(tmp_path / "a.wav", spec_of(1, 80, 100))[0]

    torch.testing.assert_close(features(44_100, 0.5), features(16_000, 0.5), atol=0.1, rtol=0)
    with pytest.raises(ptekit.PtekitError, match="longer than"):
        features(16_000, 1.5)


def test_code_in_a_model_folder_never_runs(text_model, tmp_path):
    folder = shutil.copytree(text_model, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ptekit.PtekitError):
        load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("1x3x224x224", ": [1, 3, 224, 224]"),
        ("(1, 3)", ": [1, 3]"),
        ("input_ids=1X1..256", "input_ids: [1, 1..256]"),
        ("x=1-8,16:int64", "x: int64[1..8, 16]"),
    ],
)
def test_shapes_are_read(text, read):
    assert str(*parse_shapes(text)) == read


@pytest.mark.parametrize("text", ["", "1x", "0x3", "8..2", "1x3..", "wide", "99999x99999"])
def test_bad_shapes_are_refused(text):
    with pytest.raises(ptekit.PtekitError, match="shape"):
        parse_shapes(text)


def test_an_exported_program_keeps_its_derived_sizes():
    exported = torch.export.export(
        torch.nn.Tanh(), (torch.randn(12),), dynamic_shapes=({0: 4 * Dim("k", min=2, max=8)},)
    )
    assert ptekit.export(exported).report.inputs == ("input: float32[8..32 by 4]",)


def test_a_masked_language_models_checkpoint_with_no_head_exports_as_its_encoder(text_model, tmp_path):
    import transformers

    transformers.AutoTokenizer.from_pretrained(text_model).save_pretrained(tmp_path)
    (encoder := transformers.AutoModel.from_pretrained(text_model)).save_pretrained(tmp_path)
    encoder.config.architectures = ["BertForMaskedLM"]
    encoder.config.save_pretrained(tmp_path)
    report = ptekit.export(tmp_path).report
    assert report.check.outputs[0].name == "last_hidden_state" and "no language-model head" in str(report)
