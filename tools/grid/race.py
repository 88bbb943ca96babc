"""Runs a cell's contestants as whole processes, in turns."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import click

from grid.cell import PEERS, Cell

ATTEMPTS = 3


def race(cell: Cell, names: list[str], rounds: int) -> dict[str, list[float]]:
    """Each contestant's seconds in each round."""
    if not cell.cold:
        for name in names:
            warm_up(cell, name)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(timed(cell, name))
            click.echo(f"round {turn + 1}: {name} {seconds[name][-1]:.4g} s", err=True)
    return seconds


def warm_up(cell: Cell, name: str) -> None:
    if name in PEERS:
        (empty := cell.scratch / "empty").mkdir(exist_ok=True)
        run(cell, name, empty)
    elif not cell.alone:
        # What cgx prepares depends on the whole job, and is ready by its first output.
        command, quiet = cell.command(name, cell.job.folder), subprocess.DEVNULL
        with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=_environment(cell)) as process:
            while process.poll() is None and not any((cell.scratch / name).glob("*.png")):
                time.sleep(0.05)
            process.terminate()


def timed(cell: Cell, name: str) -> float:
    if cell.cold:
        shutil.rmtree(cell.cache, ignore_errors=True)
        cell.cache.mkdir()
    for _ in range(ATTEMPTS):
        entries = set(cell.cache.iterdir())
        seconds, printed = run(cell, name, cell.job.folder)
        if cell.alone:
            return float(printed)
        if cell.cold or set(cell.cache.iterdir()) <= entries:
            return seconds
        click.echo(f"{name} added to its cache, so that run was not warm.", err=True)
    raise click.ClickException(f"The cache of {name} does not stay warm. Is its source being edited?")


def run(cell: Cell, name: str, source: Path) -> tuple[float, str]:
    """The seconds that the process took, and what it printed."""
    command = cell.command(name, source)
    shutil.rmtree(cell.scratch / name, ignore_errors=True)
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=_environment(cell))
    seconds = time.perf_counter() - start
    if done.returncode:
        raise click.ClickException(f"{name} failed:\n{done.stderr}")
    return seconds, done.stdout


def _environment(cell: Cell) -> dict[str, str]:
    return {**os.environ, "CGX_CACHE": str(cell.cache)}
