"""Models, examples and files as people really have them give what clean ones give."""

import copy
import csv
import json
import unicodedata
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from support import Attention, Function, captured, colour_classifier, convnet, mlp, sqnr_db
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ptekit
from ptekit.capture import capture
from ptekit.data import open_data
from ptekit.data.table import entries
from ptekit.models.weights import load_weights
from ptekit.preprocess.media import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)
COLOUR, GREY = Image.fromarray(PIXELS), Image.fromarray(PIXELS[..., 0])


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return COLOUR.rotate(90, expand=True), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "clean", "image", "options"),
    [
        ("a.WEBP", COLOUR, COLOUR, {"lossless": True}),
        ("a.png", COLOUR, COLOUR.convert("RGBA"), {}),
        ("a.tif", COLOUR, COLOUR.convert("CMYK"), {}),
        ("a.png", COLOUR, *turned()),
        ("a.png", GREY, GREY.convert("LA"), {}),
        ("a.png", GREY, GREY.convert("P"), {}),
        ("a.png", GREY, Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), {}),
        ("a.pgm", GREY, Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), {}),
        ("a.tif", GREY, Image.fromarray(PIXELS[..., 0] / np.float32(255)), {}),
        ("wrongly named.jpg", COLOUR, COLOUR, {"format": "PNG"}),
    ],
)
def test_an_image_in_any_form(tmp_path, name, clean, image, options):
    image.save(tmp_path / name, **options)
    assert np.array_equal(read_image(tmp_path / name), clean.convert("RGB"))


@pytest.mark.parametrize(
    "folders",
    [
        ("photos/rosé", "photos/Vert"),
        ("train/rosé", "val/vert"),
        ("training_set/0", "test_set/1"),
        ("a/2019/rosé/x", "a/2020/vert"),
        ("unpacked/0", "unpacked/1"),
        ("Train/0", "test/1"),
        (unicodedata.normalize("NFD", "rosé"), "vert"),
    ],
)
def test_labels_are_found_at_any_depth(tmp_path, folders):
    for channel, folder in enumerate(folders):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (9, 9), tuple(255 * (np.arange(3) == channel))).save(tmp_path / folder / "x.JPG")
        for stray in (".DS_Store", "Thumbs.db", "notes.txt"):
            (tmp_path / folder / stray).write_text("no picture")
    dataset = open_data(tmp_path, capture(colour_classifier(labels=["rosé", "vert", "bleu"])))
    assert {int(x.inputs[0].mean((2, 3)).argmax()): x.labels for x in dataset} == {0: (0,), 1: (1,)}


@pytest.mark.parametrize("form", ["loader", "unbatched loader", "dataset", "batches", "npz"])
def test_much_sorted_data_is_sampled_evenly(form, tmp_path, monkeypatch):
    monkeypatch.setattr("ptekit.data.MOST_SCANNED", 1000)
    x, labels = torch.zeros(4000, 16), torch.arange(4000) // 500
    np.savez(tmp_path / "d.npz", input=x, label=labels)
    data = {
        "loader": DataLoader(TensorDataset(x, labels), 256),
        "unbatched loader": DataLoader(TensorDataset(x, labels), None),
        "dataset": TensorDataset(x, labels),
        "batches": list(zip(x.split(500), labels.split(500), strict=True)),
        "npz": tmp_path / "d.npz",
    }[form]
    counts = Counter(sample.labels[0] for sample in open_data(data, captured(mlp(), x[:1])))
    assert len(counts) == 8 and min(counts.values()) > 80


def test_a_stray_quote_swallows_no_rows(tmp_path):
    (path := tmp_path / "d.csv").write_text('text,label\n"two\nlines",1\n"Hi" he said,0\n')
    assert [(x, y) for x, y, _ in entries(path, (), None, [])] == [("two\nlines", "1"), ("Hi he said", "0")]
    for rest in ("bad,0\n", 'a "bad" one,0\n'):
        path.write_text(f'text,label\nfine,1\n"good,1\n{rest}')
        with pytest.raises(ptekit.PtekitError, match=r"line 3.*Close any quote"):
            list(entries(path, (), None, []))


def compiled_in_place(module):
    module.compile(backend=lambda *_: pytest.fail("nothing needs compiling"))
    return module


def with_wrapped_parts(module):
    module[0] = torch.compile(module[0], backend=lambda *_: pytest.fail("nothing needs compiling"))
    module[2] = nn.DataParallel(module[2])
    return module


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.compile, lambda x: nn.DataParallel(torch.compile(x)), compiled_in_place]
)
def test_a_wrapped_model_gives_the_same_file(wrap):
    module, x = mlp(), torch.randn(1, 16)
    clean = ptekit.export(module, (x,), keep_on_cpu="2")
    assert ptekit.export(wrap(module), (x,), keep_on_cpu="2").buffer == clean.buffer


def test_wrapped_parts_run_plainly_and_stay_wrapped():
    clean, x = mlp(), torch.randn(1, 16)
    module = with_wrapped_parts(copy.deepcopy(clean))
    forward = module[0].forward
    assert sqnr_db(clean(x), ptekit.load(ptekit.export(module, (x,)))(x)) > 100 and module[0].forward is forward


@pytest.mark.parametrize(("name", "save"), [("w.pt", torch.save), ("w.safetensors", safetensors.torch.save_file)])
def test_weights_that_were_saved_from_a_wrapped_model(tmp_path, name, save):
    trained, fresh = mlp(), mlp()
    save(nn.DataParallel(torch.compile(trained)).state_dict(), tmp_path / name)
    load_weights(ptekit.Model(fresh), tmp_path / name)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict())


@pytest.mark.parametrize("convert", [torch.Tensor.double, torch.Tensor.numpy, lambda x: x.double().numpy()])
def test_an_example_in_numpy_or_float64_gives_the_same_file(convert):
    module, x = mlp(), torch.randn(1, 16)
    assert ptekit.export(module, convert(x)).buffer == ptekit.export(module, x).buffer


def test_a_model_that_takes_float64_keeps_it():
    model = Function(lambda x, fc: fc(x.float()), fc=nn.Linear(4, 4))
    assert ptekit.export(model, torch.randn(1, 4).double()).report.inputs == ("inputs.0: float64[1, 4]",)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_model_in_half_precision_is_delegated_like_any_other(dtype, precision):
    module, data = convnet().to(dtype), list(torch.randn(16, 1, 3, 8, 8))
    program = ptekit.export(module, (data[0],), precision=precision, data=data)
    assert program.report.delegation.cpu_work < 0.1 and module[0].weight.dtype == dtype
    assert sqnr_db(module(data[1].to(dtype)).float(), (y := ptekit.load(program)(data[1])).float()) > 25
    assert y.dtype == dtype


def test_attention_in_bfloat16_is_quantized():
    model = Attention().bfloat16().as_model()
    assert ptekit.export(model, precision="int8-dynamic").report.delegation.cpu_work < 0.1


def test_weights_with_no_values_are_refused():
    with pytest.raises(ptekit.PtekitError, match="meta device"):
        ptekit.export(mlp().to("meta"), torch.randn(1, 16))


def test_a_plan_as_people_edit_it(tmp_path):
    clean = {"target": "xnnpack", "precision": "int8", "fingerprint": "0", "rewrites": []}

    def load(**changes):
        (path := tmp_path / "plan.json").write_text(
            json.dumps(clean | changes, indent="\t"), "utf-8-sig", newline="\r\n"
        )
        return ptekit.Plan.load(path)

    assert load(precision="8A8W") == load() == ptekit.Plan(**clean)
    with pytest.raises(ptekit.PtekitError, match=r"keep_float\.0\.modul: unknown key\. Nearest: module"):
        load(keep_float=[{"modul": "fc", "operator": "aten::linear"}])
    with pytest.raises(ptekit.PtekitError, match="newer ptekit"):
        load(version=2)


@given(st.lists(st.text('ab \t\n"', min_size=1).map(lambda x: f"a{x}b"), min_size=1, max_size=5), st.booleans())
def test_tab_separated_text_is_read_as_a_spreadsheet_quoted_it(tmp_path, texts, is_first):
    order = slice(None, None, 1 if is_first else -1)
    with (path := tmp_path / "d.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([["text", "label"][order], *([text, "1"][order] for text in texts)])
    assume(not any("\t" in text and "\n" in text for text in texts))  # Its lines could each pass for a row.
    assert [row[:2] for row in entries(path, (), None, [])] == [(text, "1") for text in texts]


def test_tab_separated_text_may_hold_bare_quotes(tmp_path):
    texts = ['"so he said', "and then", 'it ended"', '"a" or "b"']
    (path := tmp_path / "d.tsv").write_text("label\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert [row[0] for row in entries(path, (), None, [])] == texts
