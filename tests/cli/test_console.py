import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from cyclegan_export.cli import console
from cyclegan_export.cli.console import pace
from cyclegan_export.cli.translate import _HeadlineFirst
from cyclegan_export.progress import Progress


@pytest.mark.parametrize(
    ("rate", "text"), [(2500, "2,500.0 a second"), (1, "1.0 a second"), (0.04, "25.0 s each")]
)
def test_a_slow_pace_is_not_rounded_to_nothing(rate, text):
    assert pace(rate) == text


def test_without_a_terminal_progress_is_a_line_a_minute(monkeypatch, capsys):
    clock = Mock(return_value=0)
    monkeypatch.setattr(console.time, "monotonic", clock)
    with console.progress_bar("steps") as progress:
        for clock.return_value in range(0, 150, 10):
            progress.update(2 * clock.return_value, 600)
    lines = "120 of 600 steps, 2.0 a second, 0:04:00 left", "240 of 600 steps, 2.0 a second, 0:03:00 left"
    assert tuple(capsys.readouterr().err.splitlines()) == lines


def test_a_terminal_gets_a_bar_and_its_messages_as_text():
    pty = pytest.importorskip("pty")
    script = """
from cyclegan_export.cli.console import progress_bar
with progress_bar("steps") as progress:
    progress.update(3, 9)
    progress.warn("[red]a.png")
"""
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", script], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"}
    )
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "3 of 9 steps" in shown
    assert "\x1b[33mWarning: [red]a.png" in shown


def test_a_note_leaves_the_bar_when_translating_begins():
    progress = _HeadlineFirst(bar := Mock(Progress))
    progress.note("Exporting.")
    progress.release("Model bundled.")
    assert [call.args for call in bar.update.call_args_list] == [(0, None, "Exporting."), (0, None)]


@pytest.mark.parametrize(
    ("separator", "escaped"), [("\n", r"\n"), ("\r", r"\r"), ("\x85", r"\x85"), ("\u2028", r"\u2028")]
)
def test_message_is_printed_as_one_line(capsys, separator, escaped):
    console.Messages().warn(f"猫{separator}Error: forged")
    assert capsys.readouterr().err == f"Warning: 猫{escaped}Error: forged\n"


def test_a_closed_stderr_stops_no_job(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", None)
    with console.progress_bar("steps") as progress:
        progress.warn("Unheard.")
        console.print_text("Done.")
    assert capsys.readouterr().out == "Done.\n"
