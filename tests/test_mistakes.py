"""A new user's near misses are understood, or refused with their real cause."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import Function, captured, colour_classifier, mlp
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


def write_project(folder, width, sizes_in="."):
    (folder / sizes_in).mkdir(parents=True, exist_ok=True)
    (folder / sizes_in / "own_layers.py").write_text(f"import torch\nnet = torch.nn.Linear({width}, 1, bias=False)")
    (folder / "net.py").write_text(
        f"import sys\nsys.path.append({str(folder / sizes_in)!r})\nfrom own_layers import net\nbuild = lambda: net"
    )
    return f"{folder}/net.py:build"


def test_projects_that_extend_the_path_each_get_their_own_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restores the path")
    factories = [write_project(tmp_path / str(width), width, "src") for width in (3, 7)]
    assert [load_model(x).module.in_features for x in factories * 2] == [3, 7, 3, 7]


def test_the_callers_module_neither_stands_in_for_a_neighbour_nor_is_lost(tmp_path, monkeypatch):
    outer, inner = write_project(tmp_path, 3), write_project(tmp_path / "inner", 7)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "own_layers", None)
    del sys.modules["own_layers"]
    import own_layers

    assert [load_model(x).module.in_features for x in (outer, inner, outer)] == [3, 7, 3]
    assert sys.modules["own_layers"] is own_layers


def test_weights_do_not_reach_the_next_load_through_a_module_that_holds_the_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restores the path")
    factory, path = write_project(tmp_path, 4), tmp_path / "tuned.pt"
    torch.save({"weight": torch.full((1, 4), 5.0)}, path)
    assert load_model(factory, weights=path).module.weight.min() == 5 and load_model(factory).module.weight.max() < 1
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(PtekitError, match="git lfs pull"):
        load_model(factory, weights=path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("utterance,label\nit is,statement\nis it,question\n", "line 3 .* header or a row"),
        ("is it,question\nit is,statement\nwas it,question\n", "line 1 .* header or a row"),
        ("text,label,Label\nit is,0,1\n", "two columns named 'label'"),
    ],
)
def test_a_header_that_is_in_doubt_is_refused(tmp_path, text, message):
    (path := tmp_path / "d.csv").write_text(text)
    with pytest.raises(PtekitError, match=message):
        list(entries(path, (), None, []))
    if text.startswith("utterance"):
        assert [row[1] for row in entries(path, ["utterance"], None, [])] == ["statement", "question"]


@pytest.mark.parametrize("splits", ["calib val more", "seg_train seg_test seg_pred", "batch1 batch2 batch3"])
def test_as_many_splits_as_classes_are_still_no_classes(tmp_path, splits):
    for split in splits.split():
        for channel, name in enumerate("abc"):
            (tmp_path / split / name).mkdir(parents=True)
            Image.new("RGB", (9, 9), tuple(255 * (np.arange(3) == channel))).save(tmp_path / split / name / "x.png")
    dataset = open_data(tmp_path, capture(colour_classifier(labels=None)))
    assert all(x.labels == (int(x.inputs[0].mean((2, 3)).argmax()),) for x in dataset)
    assert "a, b, c were matched" in dataset.notes[0]


def test_the_usual_forms_of_arrays_and_their_labels(tmp_path):
    rows, labels, one = torch.ones(3, 16), torch.arange(3), captured(nn.Linear(16, 4), X)
    two = captured(Function(torch.add), X, X + 1)
    for data, model in [([rows, labels], one), ((rows, [0, 1, 2]), one), ([((rows, rows), labels)], two)]:
        assert sorted(x.labels for x in open_data(data, model)) == [(0,), (1,), (2,)]
    np.save(tmp_path / "d.npy", rows)
    np.savez(tmp_path / "d.npz", input=rows, y_true=labels)
    assert len(list(open_data(tmp_path / "d.npy", one))) == 3
    assert "named label" in open_data(tmp_path / "d.npz", one).notes[0]


def test_a_detector_whose_scores_cross_its_threshold_is_told_so():
    def detect(x, layer):
        rows = layer(x)
        return rows[rows[:, 4] > 0, :4]

    module, data = Function(detect, layer=nn.Linear(16, 5)), list(torch.randn(4, 1000, 16))
    with pytest.raises(ptekit.CheckError, match="filter them outside the model"):
        ptekit.export(module, (data[0],), precision="int8-dynamic", data=data)
