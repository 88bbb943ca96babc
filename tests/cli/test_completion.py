"""Completion in real shells, set up by the lines that the manual gives."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from cyclegan_export.cli.main import COMMANDS
from cyclegan_export.cli.main import cgx as group

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text()
# Each prints what its shell offers for `cgx translate --backend o`. zsh's compadd works only at a prompt.
ASK = {
    "bash": "{set_up}; COMP_WORDS=(cgx translate --backend o); COMP_CWORD=3; _cgx_completion cgx; "
    'echo "${{COMPREPLY[@]}}"',
    "zsh": "autoload compinit; compinit -uD; {set_up}; compadd() {{ print ${{(P)@[-1]}} }}; "
    "words=(cgx translate --backend o); CURRENT=4; $_comps[cgx]",
    "fish": "{set_up}; complete --do-complete 'cgx translate --backend o'",
}


@pytest.mark.parametrize("shell", ASK)
def test_the_manuals_line_makes_a_shell_complete_without_heavy_imports(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    [set_up] = re.findall(rf"`(eval [^`]*{shell}_source[^`]*)`", MANUAL)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [shell, "-c", ASK[shell].format(set_up=set_up)],
        env={"PATH": path, "HOME": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
    )
    assert sorted(done.stdout.split()) == ["openvino", "ort"]
    assert "cyclegan_export.cli" in done.stderr
    assert not re.search(r"\| +(numpy|torch|onnx\w*|matplotlib)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", COMMANDS),
        ("export --f", ["--fp16"]),
        ("translate --format t", ["tiff"]),
        ("translate --precision f", ["fp32", "fp16"]),
        ("bench --device c", ["cpu", "cuda"]),
        ("train --preset p", ["paper"]),
        ("train --set crop", ["crop_size="]),
        ("train ./d", ["a file"]),
        ("translate ./s", ["a file"]),
        ("translate in ./o", ["a file"]),
        ("translate --model ", ["a file", "bundled", "faces"]),
        ("export f", ["a file", "faces"]),
        ("info --runs nowhere f", ["a file"]),
    ],
)
def test_what_is_offered(line, expected, tmp_path, monkeypatch):
    (tmp_path / "faces").mkdir()
    (tmp_path / "faces/ab.safetensors").touch()
    monkeypatch.setenv("CGX_RUNS", str(tmp_path))
    before, _, typed = line.rpartition(" ")
    items = ShellComplete(group, {}, "cgx", "").get_completions(shlex.split(before), typed)
    assert [item.value if item.type == "plain" else f"a {item.type}" for item in items] == expected
