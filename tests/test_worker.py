import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import CrashingCompiler, Function, HangingCompiler, convnet, mlp, without_repair

import ptekit
from ptekit.targets.portable import Portable
from ptekit.warm_up import start_runtime
from ptekit.worker import WorkerError, shared_worker


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_a_crash_is_an_error_and_loaded_programs_recover_unless_they_had_state():
    x = torch.randn(1, 16)
    plain = ptekit.load(ptekit.export(mlp(), (x,)).buffer)
    counting = Function(lambda x, total: total.add_(x) * 1, total=torch.zeros(1, 16))
    stateful = ptekit.load(ptekit.export(counting, (x,)).buffer)
    before, _ = plain(x), stateful(x)
    with without_repair(), pytest.raises(ptekit.PtekitError, match=r"lowering for xnnpack crashed \(Abort"):
        ptekit.export(mlp(), (x,), target=CrashingCompiler())
    assert torch.equal(plain(x), before)
    with pytest.raises(ptekit.PtekitError, match="state is gone"):
        stateful(x)


def test_a_hang_is_an_error_and_ends_the_worker(monkeypatch):
    pid = shared_worker().call("asking", os.getpid)
    monkeypatch.setenv("PTEKIT_TIME_LIMIT", "1")
    with pytest.raises(ptekit.PtekitError, match="did not finish in 1 s"):
        ptekit.export(mlp(), (torch.randn(1, 16),), target=HangingCompiler())
    assert not is_running(pid)


def test_the_worker_loses_a_variable_when_the_caller_does(monkeypatch):
    def seen_there():
        start_runtime(verbose=False)
        return shared_worker().call("asking", os.getenv, "SOME_SETTING")

    monkeypatch.setenv("SOME_SETTING", "on")
    assert seen_there() == "on"
    monkeypatch.delenv("SOME_SETTING")
    assert seen_there() is None


def test_the_worker_is_reused_and_survives_an_exception():
    pid = shared_worker().call("asking", os.getpid)
    with pytest.raises(ptekit.PtekitError, match="parsing failed: ValueError"):
        shared_worker().call("parsing", int, "x")
    assert shared_worker().call("asking", os.getpid) == pid != os.getpid()


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: shared_worker().call("negating", abs, -n), range(50))) == list(range(50))


def test_a_forked_process_gets_its_own_worker_and_leaves_ours_alone():
    ours = shared_worker().call("asking", os.getpid)
    model, x = convnet(), torch.randn(4, 3, 96, 96)
    model(x)  # Starts OpenMP's threads, which do not survive a fork.
    receiver, sender = multiprocessing.Pipe()

    def child():
        evidence = ptekit.export(model, (x,)).report.evidence
        sender.send((evidence, shared_worker().call("asking", os.getpid)))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    assert receiver.poll(120)
    evidence, theirs = receiver.recv()
    process.join()
    assert evidence == "ran" and theirs != ours == shared_worker().call("asking", os.getpid)


def test_a_script_needs_no_guard_and_its_worker_dies_when_it_is_killed(tmp_path):
    script = Path(tmp_path, "script.py")
    script.write_text(
        "import os, time\n"
        "from ptekit.worker import shared_worker\n"
        "print(shared_worker().call('asking', os.getpid), flush=True)\n"
        "shared_worker().call('waiting', time.sleep, 600)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.2)
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(pid)


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_worker_that_a_fault_has_spoilt_is_replaced(is_spoilt):
    pid = shared_worker().call("asking", os.getpid)
    with pytest.raises(ptekit.PtekitError), shared_worker().spoilt_by_faults(is_spoilt) as worker:
        worker.call("parsing", int, "x")
    assert (shared_worker().call("asking", os.getpid) != pid) == is_spoilt


def test_neither_a_full_disk_nor_a_task_that_does_not_arrive_is_blamed_on_the_model(monkeypatch):
    with pytest.raises(WorkerError, match=r"No space left.*TMPDIR") as full:
        shared_worker().call("writing", Path("/dev/full").write_bytes, b"x")
    assert not full.value.is_fault
    local = type("Local", (Portable,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Local", local, raising=False)
    with pytest.raises(ptekit.PtekitError, match="not in __main__") as unknown:
        ptekit.export(mlp(), (torch.randn(1, 16),), target=local())
    assert "at fault" not in str(unknown.value)
