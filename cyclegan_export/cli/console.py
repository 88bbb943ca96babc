"""What the commands print: results on stdout, progress and messages on stderr."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

import click

from cyclegan_export.progress import Progress

if TYPE_CHECKING:
    from rich.console import Console

SECONDS_BETWEEN_LINES = 60


@cache
def console(*, stderr: bool = False) -> "Console":
    """For tables, colours and bars. Plain lines do without: importing rich is a tenth of a short job."""
    from rich.console import Console

    # Markup is off because file names and other user text must stay text.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()  # None where it was closed.


def printable(text: str) -> str:
    """`text` with newlines and control characters escaped, so that a file name cannot forge output."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(message: str, style: str | None = None) -> None:
    """Print exactly one line to stderr."""
    if _on_terminal():
        console(stderr=True).print(printable(message), style=style)
    else:
        click.echo(printable(message), err=True)


def print_text(*lines: str) -> None:
    click.echo("\n".join(map(printable, lines)))


def print_json(result: object) -> None:
    click.echo(json.dumps(result, indent=2, default=str))


def pace(per_second: float) -> str:
    return f"{per_second:,.1f} a second" if per_second >= 1 else f"{1 / per_second:,.1f} s each"


class Messages(Progress):
    """Prints a job's notes and warnings."""

    def note(self, message: str) -> None:
        say(message)

    def warn(self, message: str) -> None:
        say(f"Warning: {message}", style="yellow")


class _Status(Messages):
    """Puts a job's progress into words, for `show`."""

    def __init__(self, unit: str, show: Callable[[int, int | None, str], None]) -> None:
        self.unit, self.show = unit, show
        self.first: tuple[float, int] | None = None

    def update(self, done: int, total: int | None, detail: str = "") -> None:
        now = time.monotonic()
        if self.first is None or not done:  # Getting ready does not count in the rate.
            self.first = now, done
        parts = [f"{done:,}{f' of {total:,}' if total else ''} {self.unit}"]
        if done > self.first[1] and now > self.first[0]:
            rate = (done - self.first[1]) / (now - self.first[0])
            parts.append(pace(rate))
            if total:
                parts.append(f"{timedelta(seconds=round((total - done) / rate))} left")
        self.show(done, total, ", ".join([*parts, detail] if detail else parts))


@contextmanager
def progress_bar(unit: str) -> Iterator[Progress]:
    """A bar with the rate and the time left on a terminal; anywhere else, a line a minute."""
    if not _on_terminal():
        yield _Status(unit, _Lines())
        return
    import rich.progress

    columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
    with rich.progress.Progress(
        *columns, console=console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:

        def show(done: int, total: int | None, status: str) -> None:
            task = bar.task_ids[0] if bar.task_ids else bar.add_task("")
            bar.update(task, completed=done, total=total, description=printable(status))

        yield _Status(unit, show)


class _Lines:
    def __init__(self) -> None:
        self.last = time.monotonic()

    def __call__(self, done: int, total: int | None, status: str) -> None:
        if time.monotonic() - self.last >= SECONDS_BETWEEN_LINES:
            self.last = time.monotonic()
            say(status)
