import itertools
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import Function, captured, colour_classifier, mlp
from torch.export import Dim
from torch.utils.data import DataLoader, TensorDataset

import ptekit
from ptekit import PtekitError
from ptekit.capture import capture
from ptekit.data import open_data
from ptekit.data.labels import Classes
from ptekit.data.samples import SampleReader
from ptekit.models import load_model


def rows_and_labels(dataset):
    """List each real row's first value with its label."""
    return sorted(
        (int(row.flatten()[0]), label)
        for sample in dataset
        for row, label in zip(sample.inputs[0][: sample.rows], sample.labels, strict=True)
    )


@pytest.fixture(scope="module")
def by_batch():
    dynamic = captured(mlp(), torch.randn(2, 16), dynamic_shapes=({0: Dim("n", max=4)},))
    return {1: captured(mlp(), torch.randn(1, 16)), 3: captured(mlp(), torch.randn(3, 16)), "dynamic": dynamic}


def test_arrays_of_one_rank_are_columns_unless_each_could_be_a_batch(by_batch):
    numbers = torch.arange(6)[:, None]
    rows, labelled = numbers.expand(6, 16).float(), [(number, number) for number in range(6)]
    assert rows_and_labels(open_data((rows, numbers), by_batch[1])) == labelled
    pair = captured(Function(torch.add), rows[:1], rows[:1] + 1)
    assert sorted(float(x.inputs[1].mean()) for x in open_data((rows, rows + 10), pair)) == [*range(10, 16)]
    assert len(list(open_data((rows, rows + 10), by_batch[1]))) == 12


@given(count=st.integers(1, 20), loader_batch=st.integers(1, 9) | st.none(), batch=st.sampled_from([1, 3, "dynamic"]))
def test_any_loader_batch_feeds_any_program_batch(by_batch, count, loader_batch, batch):
    numbers = torch.arange(count)
    loader = DataLoader(TensorDataset(numbers[:, None].expand(count, 16).double(), numbers % 8), loader_batch)
    dataset = open_data(loader, by_batch[batch])
    assert rows_and_labels(dataset) == [(number, number % 8) for number in range(count)]
    assert all(by_batch[batch].signature.misfit(sample.inputs) is None for sample in dataset)


def test_a_generator_is_read_once_and_sampled_evenly(by_batch):
    dataset = open_data(((torch.full((16,), 1.0 * n), n // 1000) for n in range(4000)), by_batch[1])
    counts = Counter(label for _, label in rows_and_labels(dataset))
    assert sum(counts.values()) == 1000 and min(counts[label] for label in range(4)) > 200
    assert len({sample.labels for sample in itertools.islice(dataset, 30)}) == 4


def test_an_endless_generator_ends_and_says_so(by_batch):
    dataset = open_data(itertools.repeat(torch.zeros(1, 16)), by_batch[1])
    assert "first 10,000" in dataset.notes[0]


class Named(torch.nn.Module):
    def forward(self, x, mask):
        return x * mask


def test_dicts_and_tuples_are_matched_to_the_arguments():
    x, mask = torch.randn(2, 1, 4)
    model = captured(Named(), x=torch.ones(1, 4), mask=torch.ones(1, 4))
    for sample in ({"mask": mask, "x": x, "labels": 2, "id": "a"}, ({"x": x, "mask": mask}, 2), (x, mask, 2)):
        (read,) = open_data([sample], model)
        torch.testing.assert_close(read.inputs, (x, mask))
        assert read.labels == (2,)
    with pytest.raises(PtekitError, match="no tensor for input mask"):
        open_data([{"x": x}], model)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (torch.zeros(1, 15), r"item 1 of the data: input has the shape \[1, 15\]"),
        (torch.full((1, 16), torch.nan), "NaN"),
        (torch.zeros(1, 16, dtype=torch.uint8), "uint8"),
        ((torch.zeros(1, 16), 8), "use 0 to 7"),
        ((torch.zeros(1, 16), 1, 2), "3 parts"),
        ("a text", "no tensor"),
    ],
)
def test_a_bad_sample_is_named(by_batch, sample, message):
    with pytest.raises(PtekitError, match=message):
        open_data([torch.zeros(1, 16), sample], by_batch[1])


class TestNpz:
    FEATURES, LABELS = np.arange(5.0)[:, None].repeat(16, 1), np.arange(5)

    @pytest.mark.parametrize(
        "save",
        [
            lambda path, x, y: np.savez(path, input=x, label=y),
            lambda path, x, y: np.savez_compressed(path, Labels=y, images=x[:, None]),
            lambda path, x, y: np.savez(path, np.asfortranarray(x), y),
        ],
    )
    def test_forms(self, by_batch, tmp_path, save):
        save(tmp_path / "d.npz", self.FEATURES, self.LABELS)
        assert rows_and_labels(open_data(tmp_path / "d.npz", by_batch[3])) == [(n, n) for n in range(5)]

    @pytest.mark.parametrize(
        ("arrays", "message"),
        [
            ({"a": FEATURES, "b": FEATURES}, "Name its arrays input"),
            ({"input": FEATURES, "label": LABELS[:4]}, "differ in their first axis"),
            ({"input": np.array([{}], dtype=object)}, "Python objects"),
        ],
    )
    def test_faults(self, by_batch, tmp_path, arrays, message):
        np.savez(tmp_path / "d.npz", **arrays)
        with pytest.raises(PtekitError, match=message):
            open_data(tmp_path / "d.npz", by_batch[1])

    def test_is_streamed(self, tmp_path):
        np.savez(tmp_path / "d.npz", np.zeros((200, 50_000), np.float32))
        model = captured(Function(torch.sin), torch.zeros(1, 50_000))
        tracemalloc.start()
        assert sum(1 for _ in open_data(tmp_path / "d.npz", model)) == 200
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4e6


class TestFolder:
    def labels_by_colour(self, root, names, model=None):
        for channel, name in enumerate(names):
            (root / name / "nested").mkdir(parents=True)
            Image.new("RGB", (9, 9), tuple(255 * (np.arange(3) == channel))).save(root / name / "nested" / "é 1.PNG")
            (root / name / "._x.png").write_bytes(b"not a picture")
        dataset = open_data(root, capture(model or colour_classifier()))
        return {int(sample.inputs[0].mean((2, 3)).argmax()): sample.labels for sample in dataset}, dataset.notes

    @pytest.mark.parametrize(
        ("names", "labels"), [(["2", "00"], [2, 0]), (["Blue", "RED"], [2, 0]), (["n3", "n1", "n2"], [2, 0, 1])]
    )
    def test_labels_by_index_name_or_order(self, tmp_path, names, labels):
        found, notes = self.labels_by_colour(tmp_path, names)
        assert found == {i: (label,) for i, label in enumerate(labels)}
        assert ["sorted order" in note for note in notes] == [True] * (len(names) == 3)

    def test_unrelated_sub_folders_are_no_labels(self, tmp_path):
        labels, notes = self.labels_by_colour(tmp_path, ["monday", "tuesday"])
        assert labels == {0: None, 1: None} and "not used as labels" in notes[0]

    def test_a_misspelt_class_is_named(self, tmp_path):
        with pytest.raises(PtekitError, match=r"'gren'.*Nearest: green"):
            self.labels_by_colour(tmp_path, ["red", "gren"])

    def test_a_function_can_preprocess(self, tmp_path):
        from torchvision import transforms

        model = colour_classifier(preprocess=transforms.Compose([transforms.Resize(8), transforms.ToTensor()]))
        assert self.labels_by_colour(tmp_path, ["red", "green"], model)[0] == {0: (0,), 1: (1,)}

    def test_a_damaged_image_is_named(self, tmp_path):
        (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
        with pytest.raises(PtekitError, match=r"broken\.jpg"):
            open_data(tmp_path, capture(colour_classifier()))


@pytest.fixture(scope="module")
def model(text_model):
    return capture(load_model(text_model))


class TestTable:
    def read(self, model, path, content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return sorted((sample.inputs[0].tolist(), sample.labels) for sample in open_data(path, model, **options))

    @pytest.mark.parametrize(
        ("name", "content"),
        [
            ("d.csv", 'text,label\n"""good"", a film",1\nit was bad,0\n'),
            ("d.CSV", '\ufeffMy reviews;\r\n\r\nLabel ; Text\r\nGLAD;"""good"", a film"\r\n;\r\nsad;it was bad\r\n'),
            ("d.tsv", 'id\tsentence\tlabel\n7\t"""good"", a film"\t1.0\n\n8\tit was bad\t0'),
            ("d.csv", 'Review,\ntext,label\n"""good"", a film",1\nit was bad,0\n'),
            ("d.jsonl", '{"Text": "\\"good\\", a film", "label": 1}\n\n{"Text": "it was bad", "label": "sad"}\n'),
        ],
    )
    def test_files_as_people_save_them(self, model, tmp_path, name, content):
        clean = self.read(model, tmp_path / "clean.tsv", 'sentence\tlabel\n"good", a film\t1\nit was bad\t0\n')
        assert [labels for _, labels in clean] == [(1,), (0,)]
        assert self.read(model, tmp_path / name, content) == clean

    def test_columns_can_be_named_and_paired(self, model, tmp_path):
        options = {"text_columns": ["A", "b"], "label_column": "stars"}
        ((ids, labels),) = self.read(model, tmp_path / "d.csv", "a,b,stars\ngood,bad,1\n", **options)
        assert (ids, labels) == ([[2, 10, 3, 11, 3]], (1,))

    def test_no_line_of_prose_is_taken_for_a_header(self, model, tmp_path):
        lines = ["good, content, bad", "Question", "a film"]
        assert len(self.read(model, tmp_path / "d.txt", "\n".join(lines))) == 3

    def test_one_column_may_be_named_without_a_list(self, model, tmp_path):
        assert self.read(model, tmp_path / "d.csv", "body\ngood\n", text_columns="body") == [([[2, 10, 3]], None)]
        with pytest.raises(PtekitError, match="are for a table"):
            ptekit.export("example:linear", data="random", label_column="stars")

    def test_rows_of_a_dataset_and_pairs(self, model):
        (row,) = open_data([{"idx": 7, "sentence": "good", "label": 1}], model)
        assert (row.inputs[0].tolist(), row.labels) == ([[2, 10, 3]], (1,))
        reader = SampleReader(model.model, model.signature, classes=None)
        assert reader.read(("good", "bad"), "")[0].inputs[0].tolist() == [[2, 10, 3, 11, 3]]
        assert reader.read(("good", 0.5), "")[0].labels is None and "not used" in reader.notes[0]

    def test_long_text_is_cut_and_short_text_padded_to_a_fixed_length(self, text_model, tmp_path):
        fixed = capture(replace(load_model(text_model), dynamic_shapes=None))
        short, long = self.read(fixed, tmp_path / "d.txt", "good\n" + "bad " * 99)
        assert short[0] == [[2, 10, 3] + [0] * 21] and long[0] == [[2] + [11] * 22 + [3]]

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("a,b\ngood,1\n", "--text-column"),
            ("text,review\ngood,bad\n", "--text-column"),
            ("text,class,target\ngood,0,1\n", "--label-column"),
            ("text,label\ngood, really,1\n", "line 2 has more cells"),
            ("text,label\ngood,happy\n", "line 2: the label 'happy'"),
            ("text,label\n", "no samples"),
            ("text\ncafé".encode("cp1252"), "UTF-8"),
        ],
    )
    def test_an_unclear_table_is_explained(self, model, tmp_path, content, message):
        with pytest.raises(PtekitError, match=message):
            self.read(model, tmp_path / "d.csv", content)


def test_keyword_arguments_that_a_loader_lacks_come_from_the_example():
    dataset = open_data(
        DataLoader(torch.randn(7, 4), 5), captured(Named(), torch.ones(1, 4), mask=torch.full((1, 4), 3.0))
    )
    assert [sample.inputs[1].tolist() for sample in dataset] == [[[3] * 4]] * 7
    assert "kept the example's values" in dataset.notes[0]


def test_sorted_order_never_overrules_a_folder_that_names_its_class():
    classes = Classes(2, ("cat", "dog"))
    assert classes.index_folders({"cat", "puppy"}) == {"cat": 0, "puppy": 1}
    assert classes.index_folders({"1", "2"}) == {"1": 0, "2": 1}
    with pytest.raises(PtekitError, match="'kitty' fits no one class"):
        classes.index_folders({"dog", "kitty"})
