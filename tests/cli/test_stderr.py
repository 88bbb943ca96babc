"""Whole processes with an empty cache, since libraries also write to stderr at import and at exit."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.released.test_released import SQUARES
from tests.train.conftest import TINY

OWN_MESSAGE = re.compile(r"(Training|Model|Exporting|Finished|Translated|The report)\b")


def test_stderr_holds_only_our_own_messages(tmp_path):
    shutil.copytree(SQUARES, tmp_path / "data")
    settings = [f"--set={key}={value}" for key, value in TINY.items()]
    environment = os.environ | {"CGX_CACHE": str(tmp_path / "cache"), "CGX_RUNS": "runs"}
    for arguments in (
        ["train", "--steps", "2", *settings],
        ["translate", "data/trainA", "out"],  # It exports first.
    ):
        command = [sys.executable, "-m", "cyclegan_export", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert result.stderr
        assert [line for line in result.stderr.splitlines() if not OWN_MESSAGE.match(line)] == []


@pytest.mark.parametrize(("arguments", "status"), [(["--version"], 0), (["info", "no-such-model"], 2)])
def test_the_process_exits_with_the_status_after_flushing_its_output(arguments, status):
    result = subprocess.run(
        [sys.executable, "-m", "cyclegan_export", *arguments], capture_output=True, text=True
    )
    assert result.returncode == status
    assert (
        ("no model 'no-such-model'" in result.stderr) if status else result.stdout.startswith("cgx, version")
    )
