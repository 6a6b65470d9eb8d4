"""A repeated export is taken from the cache, and nothing else ever is."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from support import Faulty, Function, mlp
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.cache import Cache
from ptekit.installation import installation
from ptekit.targets.xnnpack import Xnnpack

X = torch.linspace(-1, 1, 32).reshape(2, 16)
DATA = [X.roll(n) * (1 + n / 20) for n in range(4)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PTEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PTEKIT_CACHE_GB", "1")
    return tmp_path / "cache" / "programs"


def export(module=None, x=X, **options):
    torch.manual_seed(0)
    return ptekit.export(module or mlp(), None if isinstance(module, ptekit.Model) else (x,), **options)


def test_a_repeat_gives_the_same_files_with_no_compiler(folder, tmp_path):
    first = export(precision="int8", data=DATA)
    with patch("ptekit.making.lower", side_effect=AssertionError):
        again = export(precision="int8", data=iter(DATA))
    assert (again.buffer, again.companions, again.plan) == (first.buffer, first.companions, first.plan)
    assert again.report.check == first.report.check and "earlier export" in str(again.report)
    assert (first.report.cached, again.report.cached) == (False, True) and "Lower" not in again.report.seconds
    assert ptekit.check(again.save(tmp_path / "again.pte")).passed
    assert folder.stat().st_mode & 0o777 == 0o700


def test_any_change_misses():
    def nudged():
        torch.manual_seed(0)
        (module := mlp())[2].weight.data[3, 3] += 1e-6
        return module

    def as_model(**options):
        torch.manual_seed(0)
        return ptekit.Model(mlp(), (X,), **options)

    changes = [
        {},
        {"module": nudged()},
        {"module": nn.Sequential(nudged()[0], nn.Tanh(), nudged()[2])},
        {"x": X + 1e-6},
        {"dynamic_shapes": ({0: Dim("n", max=4)},)},
        {"dynamic_shapes": ({0: Dim("n", max=5)},)},
        {"module": as_model(labels=list("abcdefgh"))},
        {"module": as_model(name="other")},
        {"data": DATA},
        {"data": [*DATA[:3], DATA[3] + 1e-6]},
        {"data": [(x, [0, 1]) for x in DATA]},
        {"data": [(x, [0, 2]) for x in DATA]},
        {"target": "portable"},
        {"precision": "fp16"},
        {"keep_on_cpu": "aten::relu"},
        {"min_sqnr": 51},
        {"check": False},
        {"bare": True},
    ]
    assert not any(export(**change).report.cached for change in changes)
    assert all(export(**change).report.cached for change in changes)
    with patch("ptekit.cache.key.installation", return_value=["another torch"]):
        assert not export().report.cached


def test_a_package_counts_but_not_the_copies_that_one_puts_on_the_path(tmp_path, monkeypatch):
    (vendored := tmp_path / "site/tool/_vendor/helper-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/tool/__init__.py").touch()
    (tmp_path / "site/tool-1.0.dist-info").mkdir()
    without = list(installation())
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert (installed := list(installation())) != without
    monkeypatch.syspath_prepend(vendored.parent)  # As importing Ray or setuptools does.
    assert list(installation()) == installed


def test_no_compile_specs_are_the_same_however_they_are_spelt():
    assert [export(compile_specs=none).report.cached for none in ((), {}, [])] == [False, True, True]


def test_a_model_whose_python_changed_behind_the_same_graph_is_checked_again():
    gain = [1.0]
    module = Function(lambda x: x.sin() if torch.compiler.is_exporting() else x.sin() * gain[0])
    assert not export(module).report.cached and export(module).report.cached
    gain[0] = 2.0
    with pytest.raises(ptekit.CheckError):
        export(module)


@pytest.mark.parametrize(
    "options",
    [
        {"cache": False},
        {"dry_run": True},
        {"target": Faulty(fault="wrong_at_size_64")},
        {"module": ptekit.Model(mlp(), (X,), metric=lambda result, label: 1.0)},
        {"precision": "int8", "data": DATA, "quantizer": Xnnpack().quantizer(ptekit.precision.Precision.INT8)},
    ],
)
def test_what_depends_on_the_users_own_code_is_not_kept(options, folder):
    export(**options)
    assert not list(folder.glob("*"))


def test_a_damaged_entry_is_a_miss_or_is_whole(folder):
    first, cache, rng = export(), Cache.of_the_user(), random.Random(0)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for _ in range(300):
        at = rng.choice([rng.randrange(len(whole)), len(whole) - 1 - rng.randrange(400)])
        path.write_bytes(whole[:at] + rng.choice([b"", bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]]))
        found = cache._load(path.stem)
        assert found is None or (found.buffer, found.companions) == (first.buffer, first.companions)
    path.write_bytes(whole[:-9])
    assert not export().report.cached and export().report.cached
    assert cache._load(path.rename(path.with_stem("0" * 64)).stem) is None


def test_the_size_is_bounded_and_only_entries_are_removed(folder):
    program, keys = export(cache=False), [f"{n:064x}" for n in range(6)]
    Cache.of_the_user().store(keys[0], program)
    (notes := folder / "notes.zip").write_text("mine")
    cache = Cache(folder, int(3.5 * (folder / f"{keys[0]}.zip").stat().st_size))
    for age, key in enumerate(keys[1:]):
        cache._load(keys[0])
        cache.store(key, program)
        os.utime(folder / f"{key}.zip", (age, age))
    assert {path.stem for path in folder.iterdir()} == {keys[0], keys[4], keys[5], notes.stem}


def test_writers_and_readers_at_once_see_whole_entries(folder):
    program, keys = export(cache=False), [f"{n % 3:064x}" for n in range(120)]
    cache = Cache(Cache.of_the_user().folder, 3 * len(program.buffer) + 3 * sum(map(len, program.companions.values())))

    def use(key):
        cache.store(key, program)
        return cache._load(key)

    with ThreadPoolExecutor(8) as pool:
        found = list(filter(None, pool.map(use, keys)))
    assert found and {own.buffer for own in found} == {program.buffer} and not list(folder.glob("*.tmp"))


def test_a_folder_that_others_can_enter_or_that_cannot_be_made_is_not_used(folder, monkeypatch):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert export().report.check.passed and not list(folder.iterdir())
    monkeypatch.setenv("PTEKIT_CACHE", os.devnull)
    assert export().report.check.passed
    monkeypatch.setenv("PTEKIT_CACHE_GB", "5GB")
    with pytest.raises(ptekit.PtekitError, match="PTEKIT_CACHE_GB is '5GB'"):
        export()


def test_the_command_finds_what_another_process_made(cli, text_model):
    assert not ptekit.export(text_model).report.cached
    runs = [cli("export", text_model, "--json", *extra) for extra in ([], ["--no-cache"])]
    assert [json.loads(run.stdout)["cached"] for run in runs] == [True, False]
