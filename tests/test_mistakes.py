"""A new user's near misses are understood, or refused with their real cause."""

import pytest
import torch
from support import captured, colour_classifier, mlp
from torch import nn

import ptekit
from ptekit import PtekitError
from ptekit.capture import capture
from ptekit.data import open_data
from ptekit.data.table import entries
from ptekit.models import load_model
from ptekit.preprocess import ImageRecipe

X = torch.ones(1, 16)


@pytest.mark.parametrize("labels", [{"b": 1, "a": 0}, {1: "b", 0: "a"}, {"1": "b", "0": "a"}])
def test_labels_as_a_dict_either_way(labels):
    assert ptekit.Model(mlp(), labels=labels).labels == ("a", "b")


def test_labels_that_are_not_one_for_each_score_get_a_note():
    assert "9 labels for 3 scores" in capture(colour_classifier(labels="names.txt")).notes[0]


def diverged():
    next((module := mlp()).parameters()).data[0, 0] = torch.nan
    return module


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ptekit.Model(mlp(), labels={"a": 1, "b": 2}), "from 0 to 1"),
        (lambda: ptekit.export(mlp(), X, X), "in one tuple"),
        (lambda: ptekit.export(torch.jit.trace(mlp(), X), X), "TorchScript"),
        (lambda: ptekit.export(mlp().state_dict()), "is a state dict"),
        (lambda: ptekit.export(mlp().double(), X.double(), precision="fp16"), r"model\.float\(\)"),
        (lambda: ptekit.export(diverged(), X, precision="int8-dynamic"), "weights hold NaN"),
        (lambda: open_data([X, X / 0], captured(mlp(), X)), "item 1 .* infinity"),
        (lambda: ptekit.inspect(b"bytes"), "Save it first"),
    ],
)
def test_the_cause_is_named(attempt, message):
    with pytest.raises(PtekitError, match=message):
        attempt()


def test_a_recipe_that_does_not_fit_is_left_out():
    own = capture(colour_classifier(preprocess=ImageRecipe(size=(8, 8), mean=(0.5,), std=(0.5,))))
    assert own.model.preprocess is None and "does not make inputs" in own.notes[0]


def test_the_callers_autocast_does_not_reach_the_export():
    with torch.autocast("cpu"):
        assert ptekit.export(mlp(), X).report.check.outputs[0].sqnr_db > 80


def test_a_factory_may_lie_in_a_package_and_may_not_exit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restores the path")
    (package := tmp_path / "some_project").mkdir()
    (package / "__init__.py").touch()
    (package / "sizes.py").write_text("WIDTH = 5")
    (package / "net.py").write_text(
        "import sys, torch\nfrom .sizes import WIDTH\nfrom some_project import sizes\n"
        "def build(): return torch.nn.Linear(WIDTH, sizes.WIDTH)\ndef train(): sys.exit()"
    )
    assert load_model(f"{package}/net.py:build").module.in_features == 5
    with pytest.raises(PtekitError, match="ended the process"):
        load_model(f"{package}/net.py:train")


def test_a_dataset_is_read_to_its_length_and_two_columns_are_one_batch():
    class Wrapping(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 3
            return X[0]

    model = captured(nn.Linear(16, 4), X)
    assert len(list(open_data(Wrapping(), model))) == 3
    assert sorted(x.labels for x in open_data((torch.ones(3, 16), torch.arange(3)), model)) == [(0,), (1,), (2,)]


def test_a_json_row_may_leave_its_label_out(tmp_path):
    (path := tmp_path / "d.jsonl").write_text('{"text": "a"}\n{"text": "b", "label": 1}\n')
    assert [row[:2] for row in entries(path, (), None, [])] == [("a", None), ("b", 1)]


def test_two_projects_each_get_their_own_neighbours(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restores the path")
    for width in (3, 7):
        (folder := tmp_path / str(width)).mkdir()
        (folder / "layer_sizes.py").write_text(f"WIDTH = {width}")
        (folder / "net.py").write_text(
            "import torch, layer_sizes\nbuild = lambda: torch.nn.Linear(layer_sizes.WIDTH, 1)"
        )
    assert [load_model(f"{tmp_path}/{x}/net.py:build").module.in_features for x in (3, 7, 3)] == [3, 7, 3]
