import errno
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
from filelock import FileLock

from cyclegan_export.errors import UsageError
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.translate import lock, worker
from cyclegan_export.translate.folder import translate_folder
from cyclegan_export.translate.lock import DestinationLock
from cyclegan_export.translate.options import Options
from tests.cli.test_translate import SPEC, Negative, files, load, noise, save

HOLD_LOCK = """
import sys
from pathlib import Path
from cyclegan_export.progress import SILENT
from cyclegan_export.translate.lock import DestinationLock

with DestinationLock(Path("in"), Path("out"), {"model": "other"}, SILENT):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def fake_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(worker, "open_translator", lambda *_, **__: Negative())
    save(tmp_path / "in/a.png")
    save(tmp_path / "in/sub/b.png")


@contextmanager
def pause_job(source, destination, model):
    """Runs a job up to its first write, and lets it finish after the block."""
    started, resumed = threading.Event(), threading.Event()

    def pause(_):
        started.set()
        resumed.wait(20)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(translate_folder, source, destination, model, Options(device="cpu"), on_start=pause)
        try:
            assert started.wait(20)
            yield
        finally:
            resumed.set()
        assert job.result().failed == 0


def test_job_with_another_model_or_size_is_rejected(tmp_path, small_resnet, make_weights):
    with pause_job("in", "out", small_resnet):
        for model, options in [
            (make_weights(SPEC, seed=1), Options(device="cpu")),
            (small_resnet, Options(device="cpu", size=6, overwrite=True)),
        ]:
            with pytest.raises(UsageError, match="another model or other options is writing to"):
                translate_folder("in", "out", model, options)
    assert {path.name for path in (tmp_path / "out").rglob("*")} == {"a.png", "sub", "b.png"}
    assert np.array_equal(load(tmp_path / "out/a.png"), 255 - noise())


def test_equal_jobs_share_a_destination_and_keep_temporary_files(tmp_path, small_resnet):
    save(tmp_path / "more/c.png")
    with pause_job("in", "out", small_resnet):
        (tmp_path / "out/.cgx-0.partial").touch()
        assert translate_folder("more", "out", small_resnet, Options(device="cpu")).translated == 1
    assert files(tmp_path / "out") == {"a.png", "sub/b.png", "c.png", ".cgx-0.partial"}


@pytest.mark.parametrize("step", [1, -1], ids=["outer first", "inner first"])
def test_nested_destinations_conflict_where_outputs_overlap(small_resnet, step):
    first, second = [("in", "out"), ("in/sub", "out/sub")][::step]
    with pause_job(*first, small_resnet), pytest.raises(UsageError, match="is writing to"):
        translate_folder(*second, small_resnet, Options(device="cpu", size=6))


@pytest.mark.parametrize("step", [1, -1], ids=["outer first", "inner first"])
def test_nested_destinations_without_overlap_are_independent(small_resnet, step):
    first, second = [("in", "out"), ("in", "out/small")][::step]
    with pause_job(*first, small_resnet):
        assert translate_folder(*second, small_resnet, Options(device="cpu", size=6)).translated == 2


def test_lock_of_a_killed_process_is_removed(tmp_path, small_resnet):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_LOCK], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(UsageError, match="is writing to"):
            translate_folder("in", "out", small_resnet, Options(device="cpu"))
        process.kill()
    translate_folder("in", "out", small_resnet, Options(device="cpu"))
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a.png", "sub"}


def test_simultaneous_jobs_never_hold_conflicting_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PROBE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(lock, "_TIE_TIMEOUT_SECONDS", 0)
    holders, overlaps, progress = [], [], Mock(Progress)

    def acquire_repeatedly(model):
        for _ in range(40):
            try:
                with DestinationLock(tmp_path / "in", tmp_path / "out", {"model": model}, progress):
                    holders.append(model)
                    threading.Event().wait(0.001)
                    overlaps.append(len(set(holders)))
                    holders.remove(model)
            except UsageError:
                threading.Event().wait(0.002)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(acquire_repeatedly, "aabc"))
    assert set(overlaps) == {1}
    progress.warn.assert_not_called()
    assert not list(tmp_path.glob("out/*"))


def test_new_directories_are_removed_if_nothing_is_written(tmp_path):
    (tmp_path / "empty").mkdir()
    with DestinationLock(tmp_path / "in", tmp_path / "empty/new/out", {}, SILENT):
        assert (tmp_path / "empty/new/out").is_dir()
    assert list((tmp_path / "empty").iterdir()) == []


def test_finished_job_can_be_rerun_on_a_read_only_destination(small_resnet, monkeypatch):
    translate_folder("in", "out", small_resnet, Options(device="cpu"))
    monkeypatch.setattr(lock.FileLock, "acquire", Mock(side_effect=OSError(errno.EROFS, "Read-only")))
    assert translate_folder("in", "out", small_resnet, Options(device="cpu")).skipped == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_lock_of_another_user_blocks_only_while_it_is_held(tmp_path, monkeypatch):
    job = DestinationLock(tmp_path / "in", tmp_path / "out", {}, SILENT)
    # File modes do not restrict root, so the write permission is denied by a stub.
    monkeypatch.setattr(lock, "FileLock", Mock(side_effect=PermissionError(errno.EACCES, "Denied")))
    other_path = tmp_path / "out/.cgx-locks/other-0.lock"
    with FileLock(other_path), pytest.raises(UsageError, match=r"delete .*other-0\.lock"), job:
        pass
    other_path.parent.mkdir(exist_ok=True)
    other_path.touch()
    with job:
        assert not other_path.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
def test_lock_directory_has_the_mode_of_a_shared_destination(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out").chmod(0o777)
    with DestinationLock(tmp_path / "in", tmp_path / "out", {}, SILENT):
        assert (tmp_path / "out/.cgx-locks").stat().st_mode & 0o777 == 0o777
