import hashlib
import os
import random
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cyclegan_export
from cyclegan_export.errors import UsageError
from cyclegan_export.prepare import cache, software
from cyclegan_export.prepare.cache import cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CGX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(key, content=b"content"):
    return cached([key], ".bin", lambda path: path.write_bytes(content))


def age(path, hours):
    then = time.time() - hours * 3600
    os.utime(path, (then, then))


def test_an_entry_is_made_once_for_each_key():
    assert entry("a", b"first").read_bytes() == b"first"
    assert entry("a", b"second").read_bytes() == b"first"
    assert entry("b", b"third").read_bytes() == b"third"


def test_the_parts_of_a_key_do_not_run_together():
    keys = [["ab", "c"], ["a", "bc"], ["abc"], [1], ["1"]]
    made = [cached(key, ".txt", lambda path, key=key: path.write_text(repr(key))).read_text() for key in keys]
    assert made == [repr(key) for key in keys]


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_entry_is_remade(seed):
    chance = random.Random(seed)
    content = chance.randbytes(500)
    damaged = bytearray(content)
    if seed % 2:
        del damaged[chance.randrange(500) :]
    else:
        damaged[chance.randrange(500)] ^= 1
    entry("a", content).write_bytes(damaged)
    assert entry("a", content).read_bytes() == content


def test_a_failed_make_leaves_nothing(folder):
    def make(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(["a"], ".bin", make)
    assert not [path for path in folder.rglob("*") if path.is_dir() or path.stat().st_size]
    assert entry("a", b"whole").read_bytes() == b"whole"


def test_the_cap_drops_what_was_used_least_recently_and_nothing_else(folder, monkeypatch):
    monkeypatch.setenv("CGX_CACHE_GB", "0.0000035")
    first, second, third = (entry(key, bytes(1000)) for key in "abc")
    theirs = folder / "thesis.bin"
    theirs.write_bytes(bytes(9000))
    for hours, path in enumerate([third, second, first, theirs], 50):
        age(path, hours)
    entry("a")
    fourth = entry("d", bytes(1000))
    assert [path.exists() for path in (first, second, third, fourth, theirs)] == [
        True,
        False,
        True,
        True,
        True,
    ]


def test_entries_just_handed_out_outlast_the_cap(monkeypatch):
    monkeypatch.setenv("CGX_CACHE_GB", "0")
    assert all(path.exists() for path in [entry("a"), entry("b")])


def test_what_a_killed_job_left_is_cleared(folder):
    leftover = folder / ".cgx-making-abc"
    leftover.mkdir(parents=True)
    (leftover / "entry.onnx").write_bytes(b"half")
    age(leftover, 30)
    entry("a")
    assert not leftover.exists()


def test_two_processes_make_an_entry_once(tmp_path):
    script = """
import sys, time
from cyclegan_export.prepare.cache import cached
def make(path):
    with open(sys.argv[1], "a") as log, path.open("w") as file:
        log.write("made ")
        print("one", file=file, flush=True)
        time.sleep(0.5)
        print("two", file=file)
print(*cached(["shared"], ".txt", make).read_text().split())
"""
    command = [sys.executable, "-c", script, tmp_path / "log"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [process.communicate()[0] for process in processes] == ["one two\n"] * 2
    assert (tmp_path / "log").read_text() == "made "


@pytest.mark.parametrize("change", ["runtime", "pass"])
def test_keys_follow_the_runtime_and_our_own_code(change, tmp_path, monkeypatch):
    package = tmp_path / "package"
    shutil.copytree(Path(cyclegan_export.__file__).parent / "export", package / "export")
    monkeypatch.setattr(cyclegan_export, "__file__", str(package / "__init__.py"))
    monkeypatch.setattr(cache, "software_digest", software.software_digest.__wrapped__)
    entry("a", b"old")
    assert entry("a", b"new").read_bytes() == b"old"
    if change == "runtime":
        (tmp_path / "site/onnxruntime_gpu-99.0.dist-info").mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path / "site")
    else:
        with (package / "export" / "tune.py").open("a") as file:
            file.write("TILE = 6\n")
    assert entry("a", b"new").read_bytes() == b"new"


def test_keys_cover_each_version_that_the_standard_library_finds():
    records = [
        f"{name.replace('-', '_')}-{version}.dist-info" for name, version in software.versions().items()
    ]
    assert len(records) >= 5
    assert set(records) <= set(software._installed())


def test_keys_follow_which_of_two_installs_comes_first(tmp_path, monkeypatch):
    for version in "12":
        (tmp_path / version / f"onnx-{version}.0.dist-info").mkdir(parents=True)
    digests = set()
    for order in "12", "21":
        monkeypatch.setattr(sys, "path", [str(tmp_path / version) for version in order])
        digests.add(software.software_digest.__wrapped__())
    assert len(digests) == 2


def test_a_remembered_hash_follows_the_content_even_where_size_and_time_stay(tmp_path):
    file = tmp_path / "weights"
    for content in b"one", b"two", b"one":
        file.write_bytes(content)
        os.utime(file, (0, 0))
        assert cache.remembered_digest(file) == hashlib.sha256(content).hexdigest()


def test_without_a_home_the_cache_is_a_private_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert cache.outlasts_process()
    monkeypatch.delenv("CGX_CACHE")
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", lambda name: tmp_path / "file" / name)
    assert not cache.outlasts_process()
    made = entry("a")
    assert made.read_bytes() == b"content"
    assert sys.platform == "win32" or stat.S_IMODE(made.parent.stat().st_mode) == 0o700


def test_a_tilde_that_is_nobodys_home_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CGX_CACHE", "~cgx-cache")
    assert entry("a").is_relative_to(tmp_path / "~cgx-cache")


@pytest.mark.parametrize("variable", ["CGX_CACHE", "CGX_CACHE_GB"])
def test_a_setting_that_cannot_be_used_is_named(variable, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(variable, str(tmp_path / "file"))
    with pytest.raises(UsageError, match=f"{variable} is"):
        entry("a")
