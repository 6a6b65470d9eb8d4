"""A kill, a full disk or a second writer loses nothing, and leaves nothing behind."""

import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from ptekit.files import write_together

# Its data is never read to the end, and meanwhile the worker holds a temporary folder.
SLOW = """
import tempfile, time, torch
from ptekit.worker import shared_worker

def build():
    shared_worker().call("littering", tempfile.mkdtemp)
    open("started", "w").close()
    time.sleep(600)
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("command", "ending"),
    [("export", signal.SIGTERM), ("export", signal.SIGKILL), ("build", signal.SIGINT), ("build", signal.SIGKILL)],
)
def test_a_signal_leaves_the_old_file_and_no_process_or_temporary_file(tmp_path, command, ending):
    (tmp_path / "net.py").write_text(SLOW)
    (tmp_path / "ptekit.toml").write_text('[[export]]\nmodel = "net.py:build"')
    for folder in (out := tmp_path / "out", temporary := tmp_path / "tmp"):
        folder.mkdir()
    (out / "build.pte").write_bytes(b"old")
    arguments = ["net.py:build", "-o", "out"] if command == "export" else []
    process = psutil.Popen(
        [sys.executable, "-m", "ptekit", command, *arguments],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert wait_until((tmp_path / "started").exists) and list(temporary.glob("ptekit-*/**/tmp*"))
    workers = process.children(recursive=True)
    process.send_signal(ending)
    assert b"Traceback" not in process.communicate(timeout=60)[1] and process.returncode and workers
    assert wait_until(lambda: not any(map(is_running, workers)), 30)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {"build.pte": b"old"}
    assert [path for path in temporary.iterdir() if not path.name.startswith("torchinductor")] == []


def write_in_a_process(folder, code, **options):
    start = "import os; from pathlib import Path; from ptekit.files import write_together\n"
    return subprocess.run([sys.executable, "-c", start + code], cwd=folder, capture_output=True, text=True, **options)


def test_a_write_that_runs_out_of_room_keeps_the_old_files(tmp_path):
    write_together(old := {tmp_path / "a": b"old", tmp_path / "b": b"old"})
    code = "write_together({Path('a'): b'new', Path('b'): bytes(5000)})"
    done = write_in_a_process(tmp_path, code, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)))
    assert "PtekitError: cannot write b" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    write_together({tmp_path / "a": b"old"})
    write_in_a_process(tmp_path, "os.fsync = lambda _: os.kill(os.getpid(), 9); write_together({Path('a'): b'new'})")
    assert (tmp_path / "a").read_bytes() == b"old" and len(os.listdir(tmp_path)) == 2
    write_together({tmp_path / "b": b""})
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_two_writers_never_mix_their_files(tmp_path, monkeypatch):
    rename, order = os.replace, []

    def slowly(source, destination):
        order.append(source.read_bytes())
        time.sleep(0.02)
        rename(source, destination)

    monkeypatch.setattr(os, "replace", slowly)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda own: write_together({tmp_path / name: own for name in "abc"}), [b"1", b"2"]))
    assert b"".join(order) in (b"111222", b"222111")


def test_an_unwritable_folder_is_found_before_the_model_is_loaded(cli, tmp_path):
    (tmp_path / "taken").touch()
    done = cli("export", "no/such-model", "-o", "taken/m.pte")
    assert done.returncode == 1 and "cannot write in" in done.stderr


def test_an_output_never_replaces_a_file_of_another_kind(cli, tmp_path):
    for name in ("net.py", "x.npz"):
        (tmp_path / name).write_text("precious")
    assert "is not a program" in cli("export", "net.py:build", "-o", "net.py").stderr
    assert "is an input" in cli("run", "m.pte", "x.npz", "-o", "x.npz").stderr
    assert {(tmp_path / name).read_text() for name in ("net.py", "x.npz")} == {"precious"}
