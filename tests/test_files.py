import errno
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import mlp

import ptekit
from ptekit.files import write_together
from ptekit.formats.pte import read_methods


@pytest.fixture(scope="module")
def program():
    return ptekit.export(mlp(), (torch.randn(1, 16),))


def test_a_path_names_a_file_or_a_folder(program, tmp_path):
    assert program.save(tmp_path) == tmp_path / "Sequential.pte"
    assert program.save(tmp_path / "new" / "folder") == tmp_path / "new" / "folder" / "Sequential.pte"
    assert program.save(f"{tmp_path}/v1.2/") == tmp_path / "v1.2" / "Sequential.pte"
    assert program.save(tmp_path / "new" / "m.pte").read_bytes() == program.buffer
    assert sorted(os.listdir(tmp_path / "new")) == ["folder", "m.golden.safetensors", "m.pte"]


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space"), ptekit.PtekitError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_files_and_nothing_else(program, tmp_path, monkeypatch, fault, raised):
    old = {"m.pte": b"old program", "m.golden.safetensors": b"old cases"}
    for name, content in old.items():
        (tmp_path / name).write_bytes(content)
    outcomes = iter([None, fault])

    def fsync(_):
        if outcome := next(outcomes):
            raise outcome

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(raised):
        program.save(tmp_path / "m.pte")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == old


def test_a_private_file_stays_private(program, tmp_path):
    (tmp_path / "m.pte").touch(0o600)
    assert program.save(tmp_path / "m.pte").stat().st_mode & 0o777 == 0o600


def test_delegates_are_read_from_the_file(program):
    found = {x.name: (x.input_count, [own.backend for own in x.delegates]) for x in read_methods(program.buffer, "it")}
    assert found == {"forward": (1, ["XnnpackBackend"]), "ptekit_metadata": (0, [])}


@given(st.floats(0, 0.999))
def test_a_file_that_is_cut_anywhere_is_refused(program, share):
    with pytest.raises(ptekit.PtekitError, match=r"cut short|not an ExecuTorch program|damaged"):
        ptekit.load(program.buffer[: int(share * len(program.buffer))])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ptekit.PtekitError, match=r"cannot read .*none\.pte"):
        ptekit.load(tmp_path / "none.pte")


@pytest.mark.parametrize("fault", [PermissionError(1, "not permitted"), KeyboardInterrupt()])
def test_files_are_replaced_together_or_not_at_all(tmp_path, monkeypatch, fault):
    old = {tmp_path / "net.ptd": b"old weights", tmp_path / "net.pte": b"old program"}
    write_together(old)
    rename, faults = os.replace, [fault]

    def rename_all_but_the_program(source, destination):
        if destination.suffix == ".pte" and faults:
            raise faults.pop()
        rename(source, destination)

    monkeypatch.setattr(os, "replace", rename_all_but_the_program)
    with pytest.raises((ptekit.PtekitError, KeyboardInterrupt)):
        write_together({tmp_path / "net.etrecord": b"new", **dict.fromkeys(old, b"new")})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old
