"""Measures large pictures through `cgx translate`: peak resident memory, and pieces against whole. For Linux.

\b
resnet   12 megapixels through a ResNet 9 x 64 under the cap, on an empty cache
bundled  50 megapixels through the bundled model under the cap, on an empty cache
speed    both models, whole and in pieces, taking turns
"""

import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

from cyclegan_export.bundled import SAMPLES
from cyclegan_export.machine import cores
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.models.weights import build_generator, save_weights
from cyclegan_export.prepare.cache import usable_folder
from cyclegan_export.prepare.hardware import cpu_name

CAP = 2 * 10**9
NO_CAP = 10**12
MEGAPIXELS = {"resnet": 12, "bundled": 50}
MOST_TIMES_THE_WHOLE = 1.5

# The peak that a parent is told of would include this process's own.
CGX_WITH_ITS_PEAK = """
import atexit, sys
from cyclegan_export.cli.main import cgx
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
cgx()
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    in_pieces: bool
    output: Path


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([*MEGAPIXELS, "speed"]))
@click.option("--backend", default="auto", show_default=True)
@click.option("--copies", default=1, show_default=True, help="Pictures in the folder whose peak is measured.")
@click.option("--megapixels", default=2.0, show_default=True, help="Of the picture that is timed.")
@click.option(
    "--speed-cap", default=12 * 10**8, show_default=True, help="In bytes; the timed picture must not fit."
)
@click.option("--rounds", default=2, show_default=True)
def main(
    parts: tuple[str, ...], backend: str, copies: int, megapixels: float, speed_cap: int, rounds: int
) -> None:
    click.echo(f"{cpu_name()}, {cores()} cores")
    passed = []
    with tempfile.TemporaryDirectory(dir=usable_folder()) as temporary:
        work = Path(temporary)
        torch.manual_seed(0)
        save_weights(work / "ab.safetensors", build_generator(ResnetSpec()).state_dict(), Card(ResnetSpec()))
        for name, model in (("resnet", work / "ab.safetensors"), ("bundled", "bundled")):
            flags = ["--model", str(model), "--backend", backend]
            if name in parts or not parts:
                passed.append(peak(name, pictures(work / name, MEGAPIXELS[name], copies), flags))
            if "speed" in parts or not parts:
                passed.append(race(name, pictures(work / name, megapixels, 1), flags, speed_cap, rounds))
    if not all(passed):
        raise click.ClickException("A target was missed.")


def pictures(parent: Path, megapixels: float, copies: int) -> Path:
    """A folder of a sample enlarged to 4:3, with grain so that the codecs have work."""
    folder = parent / f"{megapixels:g} megapixels"
    folder.mkdir(parents=True, exist_ok=True)
    height = math.ceil(math.sqrt(megapixels * 1e6 * 3 / 4))
    pixels = np.array(Image.open(SAMPLES / "coffee.jpg").resize((math.ceil(height * 4 / 3), height)))
    for copy in range(copies):
        grain = np.random.default_rng(copy).integers(8, size=pixels.shape, dtype=np.uint8)
        Image.fromarray(pixels ^ grain).save(folder / f"{copy}.jpg", quality=90)
    return folder


def translate(folder: Path, flags: list[str], cap: int) -> Run:
    output = Path(tempfile.mkdtemp(dir=folder.parent))
    words = [
        "translate",
        folder,
        output,
        *flags,
        "--size",
        "native",
        "--device",
        "cpu",
        "--max-memory",
        str(cap),
    ]
    environment = {**os.environ, "CGX_CACHE": str(folder.parent / "cache")}
    began, before = time.perf_counter(), os.times()
    command = [sys.executable, "-c", CGX_WITH_ITS_PEAK, *words]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds, cpu_seconds = time.perf_counter() - began, sum(os.times()[2:4]) - sum(before[2:4])
    if run.returncode:
        raise click.ClickException(run.stderr.partition("Name:")[0])
    peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", run.stderr)[0])
    return Run(seconds, cpu_seconds, peak_bytes, "exact pieces" in run.stderr, output / "0.png")


def peak(name: str, folder: Path, flags: list[str]) -> bool:
    run = translate(folder, flags, CAP)
    click.echo(
        f"{name}, {folder.name}: peak {run.peak_bytes / 1e9:.2f} GB under a cap of {CAP / 1e9:g}, "
        f"{run.seconds:.0f} s ({run.cpu_seconds:.0f} s of CPU)"
    )
    return run.peak_bytes < CAP


def race(name: str, folder: Path, flags: list[str], cap: int, rounds: int) -> bool:
    """The first round only fills the cache."""
    turns = [[translate(folder, flags, limit) for limit in (NO_CAP, cap)] for _ in range(rounds + 1)][1:]
    whole, pieces = turns[-1]
    if whole.in_pieces or not pieces.in_pieces:
        raise click.ClickException("The picture fits under the cap. Raise --megapixels or lower --speed-cap.")
    ratio = statistics.median(b.seconds / a.seconds for a, b in turns)
    cpu_ratio = statistics.median(b.cpu_seconds / a.cpu_seconds for a, b in turns)
    levels = np.abs(np.array(Image.open(whole.output), int) - np.array(Image.open(pieces.output))).max()
    click.echo(
        f"{name}, {folder.name}: whole {whole.seconds:.1f} s and {whole.peak_bytes / 1e9:.2f} GB, "
        f"pieces {pieces.seconds:.1f} s and {pieces.peak_bytes / 1e9:.2f} GB; "
        f"median {ratio:.2f}x the time ({cpu_ratio:.2f}x the CPU time), at most {levels} level apart"
    )
    return ratio <= MOST_TIMES_THE_WHOLE and levels <= 1


if __name__ == "__main__":
    main()
