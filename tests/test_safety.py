"""A stranger's file runs no code, is refused quickly past a limit, and breaks no reader."""

import io
import json
import os
import pickle
import struct
import zipfile
import zlib
from contextlib import suppress

import flatbuffers
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import captured, colour_classifier, mlp

import ptekit
from ptekit import PtekitError
from ptekit.capture import capture
from ptekit.data import open_data
from ptekit.data.npz import read_whole
from ptekit.data.table import entries
from ptekit.fleet.orders import read_orders
from ptekit.formats.etrecord import read_sources
from ptekit.formats.pte import read_weights
from ptekit.models.weights import load_weights
from ptekit.preprocess.media import read_audio, read_image
from ptekit.verify.golden import read_golden


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    program = ptekit.export(mlp(), (torch.randn(1, 16),), etrecord=True)
    return program, program.save(tmp_path_factory.mktemp("saved") / "m.pte", plan=True)


@pytest.fixture(scope="module")
def vector_model():
    return captured(mlp(), torch.zeros(1, 16))


def test_no_reader_unpickles(saved, vector_model, tmp_path):
    trap = Trap(tmp_path / "sprung")
    (tmp_path / "m.pte").write_bytes(saved[0].buffer)
    for name in ("x.pte", "m.golden.safetensors", "m.plan.json", "m.etrecord", "dump", "bare.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    np.savez(tmp_path / "d.npz", input=np.array([trap], dtype=object))
    np.save(tmp_path / "d.npy", np.array([trap], dtype=object))
    torch.save({"0.weight": trap}, tmp_path / "w.pt")
    from ptekit.cli.run import run_file

    for read in (
        lambda: ptekit.inspect(tmp_path / "x.pte"),
        lambda: ptekit.load(tmp_path / "x.pte"),
        lambda: ptekit.check(tmp_path / "m.pte"),
        lambda: ptekit.Plan.load(tmp_path / "m.plan.json"),
        lambda: ptekit.profile(tmp_path / "m.pte"),
        lambda: ptekit.profile(saved[1], etdump=tmp_path / "dump"),
        lambda: open_data(tmp_path / "d.npz", vector_model),
        lambda: open_data(tmp_path / "bare.npz", vector_model),
        lambda: load_weights(ptekit.Model(mlp()), tmp_path / "w.pt"),
        *(
            lambda name=name: run_file(saved[1], None, [str(tmp_path / name)], None, 1, None, verbose=False)
            for name in ("d.npy", "d.npz", "bare.npz")
        ),
    ):
        with pytest.raises(PtekitError):
            read()
    assert not (tmp_path / "sprung").exists()
    pickle.loads(pickle.dumps(trap))
    assert (tmp_path / "sprung").exists()


def test_a_model_that_a_file_names_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("open('sprung', 'w')")
    ptekit.export(ptekit.Model(mlp(), torch.randn(1, 16), name="net.py:build")).save("m.pte")
    assert ptekit.inspect("m.pte").source.model == "net.py:build"
    assert ptekit.check("m.pte").passed and ptekit.profile("m.pte").runs and not (tmp_path / "sprung").exists()


def test_postscript_under_a_pictures_name_never_reaches_ghostscript(tmp_path, monkeypatch):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg", format="EPS")
    monkeypatch.setattr("PIL.EpsImagePlugin.Ghostscript", lambda *_: pytest.fail("it ran"))
    with pytest.raises(PtekitError, match="cannot identify"):
        read_image(tmp_path / "a.jpg")


class TestLimits:
    @pytest.mark.parametrize(
        ("name", "size", "read"),
        [
            ("p.json", 1 << 25, ptekit.Plan.load),
            ("b.toml", 1 << 25, ptekit.build),
            ("m.pte", 1 << 37, ptekit.load),
            ("d.csv", 1 << 31, lambda path: next(entries(path, (), None, []))),
        ],
    )
    def test_bytes(self, tmp_path, name, size, read):
        (path := tmp_path / name).touch()
        os.truncate(path, size)
        with pytest.raises(PtekitError, match=f"has {size:,} bytes, and ptekit takes up to"):
            read(path)

    def test_an_endless_device(self):
        with pytest.raises(PtekitError, match="is a device"):
            ptekit.load("/dev/zero")

    @pytest.mark.parametrize("pillows_own", [Image.MAX_IMAGE_PIXELS, None])
    def test_pixels(self, tmp_path, monkeypatch, pillows_own):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_own)
        Image.new("L", (1, 1)).save(stream := io.BytesIO(), "PNG")
        header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + stream.getvalue()[24:29]
        content = stream.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + stream.getvalue()[33:]
        (tmp_path / "a.png").write_bytes(content)
        with pytest.raises(PtekitError, match=r"a\.png.*pixels"):
            read_image(tmp_path / "a.png")

    def test_a_strip_that_resizing_would_blow_up(self, tmp_path):
        Image.new("L", (1, 4_000_000)).save(tmp_path / "a.png")
        with pytest.raises(PtekitError, match=r"a\.png.*once resized"):
            open_data(tmp_path, capture(colour_classifier()))

    def test_sound_that_resampling_would_blow_up(self, tmp_path):
        soundfile.write(tmp_path / "a.wav", np.zeros(100_000), 1)
        with pytest.raises(PtekitError, match="Split the recording"):
            read_audio(tmp_path / "a.wav", 16_000)

    def test_an_array_that_claims_too_much(self, tmp_path, vector_model):
        with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive, archive.open("input.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2, 1 << 40)})
        with pytest.raises(PtekitError, match="in one piece"):
            open_data(tmp_path / "d.npz", vector_model)

    def test_inputs_that_unpack_to_too_much(self, tmp_path, monkeypatch):
        monkeypatch.setattr("ptekit.data.npz.TENSOR_BYTES", 1000)
        np.savez_compressed(tmp_path / "x.npz", np.zeros(1000))
        with pytest.raises(PtekitError, match="bytes unpacked"):
            read_whole(tmp_path / "x.npz")

    def test_a_cell(self, tmp_path):
        (path := tmp_path / "d.csv").write_text(f"text,label\n{'a' * 131_072},1\n{'a' * 131_073},1\n")
        rows = entries(path, (), None, [])
        assert len(next(rows)[0]) == 131_072
        with pytest.raises(PtekitError, match=r"line 3.*field limit"):
            next(rows)

    def test_nesting(self, tmp_path):
        deep = "[" * 100_000 + "]" * 100_000
        for name, text, read in (
            ("p.json", deep, ptekit.Plan.load),
            ("b.toml", f"export = {deep}", ptekit.build),
            ("d.jsonl", deep, lambda path: next(entries(path, (), None, []))),
        ):
            (tmp_path / name).write_text(text)
            with pytest.raises(PtekitError, match="ecursion"):
                read(tmp_path / name)
        tmp_path.joinpath(*"a" * 70).mkdir(parents=True)
        with pytest.raises(PtekitError, match="levels of folders"):
            open_data(tmp_path, capture(colour_classifier()))

    def test_offsets_that_all_lead_to_one_table(self, tmp_path):
        """It has 20,000 methods of 20,000 chains each, in 160 kB."""
        builder = flatbuffers.Builder()
        builder.StartObject(1)
        table = builder.EndObject()
        for field in (5, 1):
            builder.StartVector(4, 20_000, 4)
            for _ in range(20_000):
                builder.PrependUOffsetTRelative(table)
            vector = builder.EndVector()
            builder.StartObject(9)
            builder.PrependUOffsetTRelativeSlot(field, vector, 0)
            table = builder.EndObject()
        builder.Finish(table, b"ET12")
        (tmp_path / "m.pte").write_bytes(builder.Output())
        with pytest.raises(PtekitError, match="damaged"):
            ptekit.inspect(tmp_path / "m.pte")


EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from(
    [b'"', b"\n", b",", b"\t", b"[", b"{", b"-1", b"null", b"1e999", b"\xff\xff\xff\xff", b"\0"]
)), min_size=1, max_size=4)  # fmt: skip


def edited(content, edits, *, keeps_length=False):
    content = bytearray(content)
    for share, dropped, added in edits:
        start = int(share * len(content))
        content[start : start + (len(added) if keeps_length else dropped)] = added
    return bytes(content)


class TestFuzzing:
    """Each reader takes its seed, and meets any damage to it with a result or a PtekitError."""

    @pytest.fixture(scope="class")
    @classmethod
    def readers(cls, saved, vector_model):
        from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
        from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

        program, path = saved
        np.savez(arrays := io.BytesIO(), input=np.zeros((2, 16), np.float32), label=[0, 1])
        ptd = FlatTensorSerializer().serialize(DataPayload([b"weights"], {"w": DataEntry(0, 16, None)}))
        table = lambda path: list(entries(path, (), None, []))  # noqa: E731
        return {
            "x.pte": (program.buffer, ptekit.inspect),
            "x.ptd": (bytes(ptd), lambda path: read_weights(path.read_bytes(), "it")),
            "x.safetensors": (
                program.companions[".golden.safetensors"],
                lambda path: read_golden(path.read_bytes(), program.buffer, "it"),
            ),
            "x.etrecord": (program.companions[".etrecord"], lambda path: read_sources(path, "forward")),
            "x.npz": (arrays.getvalue(), lambda path: list(open_data(path, vector_model))),
            "x.json": (path.with_suffix(".plan.json").read_bytes(), ptekit.Plan.load),
            "x.toml": (b'output = "o"\n[[export]]\nmodel = "a"\ntargets = ["qnn:SM8650"]\ndata = "d"\n', read_orders),
            "x.csv": (b'Title\ntext,label\n"a, b",1\nc,0\n', table),
            "x.tsv": (b"sentence\tlabel\na\t1\n", table),
            "x.jsonl": (json.dumps({"text": "a", "label": 1}).encode(), table),
        }

    @pytest.mark.parametrize(
        "suffix", ["pte", "ptd", "safetensors", "etrecord", "npz", "json", "toml", "csv", "tsv", "jsonl"]
    )
    @settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))
    @given(edits=EDITS)
    def test_reader(self, readers, saved, suffix, edits):
        seed, read = readers[name := f"x.{suffix}"]
        (path := saved[1].with_name(name)).write_bytes(seed)
        assert read(path)
        path.write_bytes(edited(seed, edits, keeps_length=b"\0" in seed))
        with suppress(PtekitError):
            read(path)
