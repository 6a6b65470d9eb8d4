import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
gc.set_threshold(100_000)  # As in the command.
os.environ["PTEKIT_CACHE_GB"] = "0"  # Each test does its own work, and leaves nothing in the user's cache.

WORDS = ["the", "a", "film", "is", "was", "good", "bad", "great", "dull", "it", "and", "i", "of", "to", "in"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(tmp_path):
    """Run the real command in its own process, in an empty folder."""

    def run(*arguments, env=None):
        command = [sys.executable, "-m", "ptekit", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | (env or {}), capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    from cuda_rig import Rig, obstacle

    if reason := obstacle():
        pytest.skip(reason)
    return Rig(tmp_path_factory.mktemp("rig"))


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """The folder of a tiny BERT classifier that takes up to 24 tokens."""
    import transformers

    folder = tmp_path_factory.mktemp("models") / "tiny-bert"
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=24,
        initializer_range=0.2,
        id2label={0: "sad", 1: "glad"},
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """The folder of a tiny timm classifier."""
    import timm
    from timm.models import save_for_hf

    folder = tmp_path_factory.mktemp("models") / "tiny-net"
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", num_classes=3)
    module.pretrained_cfg["input_size"] = (3, 32, 32)
    save_for_hf(module, folder, model_config={"label_names": ["red", "green", "blue"]}, safe_serialization=True)
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Pictures in three sub-folders, each named after the colour that is strongest in them."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (root / name).mkdir()
        for number in range(12):
            pixels = rng.integers(0, 120, (40, 52, 3)) + 100 * (np.arange(3) == channel)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root
