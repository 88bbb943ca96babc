import errno
import hashlib
import json
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from unittest.mock import Mock

import pytest

from cyclegan_export.errors import UsageError
from cyclegan_export.files import hold_flock
from cyclegan_export.prepare.export_folder import SUFFIXES, refuse_foreign_files, write_export

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
RENAME_COUNT = 6


def export(directory, version):
    refuse_foreign_files(directory, "ab", None)
    write_export(directory, "ab", {suffix: f"{version}{suffix}".encode() for suffix in SUFFIXES}, {})


def export_until_killed(directory, version, completed_renames):
    def run_child():
        replace, calls = os.replace, count()

        def replace_or_die(source, destination):
            if next(calls) == completed_renames:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, destination)

        os.replace = replace_or_die
        export(directory, version)

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("has_earlier_export", [False, True])
@pytest.mark.parametrize("completed_renames", range(RENAME_COUNT))
def test_export_recovers_from_kills_between_renames(tmp_path, has_earlier_export, completed_renames):
    if has_earlier_export:
        export(tmp_path, "first")
    export_until_killed(tmp_path, "second", completed_renames)
    export_until_killed(tmp_path, "third", 2)
    export(tmp_path, "last")

    expected = {f"ab{suffix}": f"last{suffix}".encode() for suffix in SUFFIXES}
    actual = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in expected.items()}
    assert json.loads(actual.pop("ab.json")) == {"cgx_export": 1, "files": hashes}
    assert actual == expected


def test_file_edited_after_a_kill_is_still_protected(tmp_path):
    export_until_killed(tmp_path, "first", 3)
    (tmp_path / "ab.trtexec.sh").write_text("# edited")
    with pytest.raises(UsageError, match="was not written by cgx export"):
        export(tmp_path, "second")


def test_temporary_file_of_another_command_is_kept(tmp_path):
    (other := tmp_path / ".cgx-0123456789abcdef.partial").touch()
    export(tmp_path, "first")
    assert other.exists()


def test_export_waits_for_the_directory_lock(tmp_path):
    with ThreadPoolExecutor(1) as pool, hold_flock(tmp_path):
        assert not wait([pool.submit(export, tmp_path, "first")], timeout=0.2).done
    assert (tmp_path / "ab.onnx").read_text() == "first.onnx"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_export_without_flock_succeeds_and_keeps_temporary_files(tmp_path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    (other := tmp_path / ".cgx-export-0.partial").touch()
    export(tmp_path, "first")
    assert (tmp_path / "ab.onnx").read_text() == "first.onnx"
    assert other.exists()
