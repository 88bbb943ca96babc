"""Times a GPU job's pipeline, from 256x256 JPEG to PNG, with a copy in place of the network. Needs no GPU."""

import json
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np
from PIL import Image

from cyclegan_export import bundled
from cyclegan_export.machine import cores
from cyclegan_export.prepare.plan import Job, plan_job
from cyclegan_export.prepare.translator import Translator
from cyclegan_export.translate import folder, worker
from cyclegan_export.translate.options import Options

SIDE = 256


def write_crops(directory, image_count):
    """Write seeded crops of the bundled samples as JPEGs."""
    samples = [Image.open(path).resize((2 * SIDE, 2 * SIDE)) for path in sorted(bundled.SAMPLES.iterdir())]
    offsets = np.random.default_rng(0).integers(SIDE, size=(image_count, 2)).tolist()
    directory.mkdir()
    for index, (left, top) in enumerate(offsets):
        crop = samples[index % len(samples)].crop((left, top, left + SIDE, top + SIDE))
        crop.save(directory / f"{index:05}.jpg", quality=90)


def time_job(source, process_count):
    """Milliseconds per image. The main process's user time bounds the time for which it holds the GIL."""
    copy = Translator(np.copy, "torch", "cuda:0", "fp16", plan_job(Job(), None, "torch", "cuda:0", cores()))
    with (
        tempfile.TemporaryDirectory() as destination,
        patch.object(worker, "open_translator", lambda *_, **__: copy),
        patch.object(folder, "count_codec_processes", lambda *_: process_count),
    ):
        before, started = os.times(), time.perf_counter()
        summary = folder.translate_folder(source, destination, "bundled", Options(size="native"))
        wall_seconds, cpu_seconds = time.perf_counter() - started, np.subtract(os.times(), before)[:4]
    seconds = {"wall_ms": wall_seconds, "cpu_ms": cpu_seconds.sum(), "main_user_ms": cpu_seconds[0]}
    return {name: round(1000 * float(value) / summary.translated, 3) for name, value in seconds.items()}


@click.command(help=__doc__)
@click.option("--images", "image_count", default=10_000, show_default=True)
@click.option("--rounds", "round_count", default=3, show_default=True)
def main(image_count, round_count):
    with tempfile.TemporaryDirectory() as directory:
        write_crops(Path(directory, "in"), image_count)
        for process_count in [0, cores()] * round_count:
            click.echo(
                json.dumps(
                    {"codec_processes": process_count, **time_job(Path(directory, "in"), process_count)}
                )
            )


if __name__ == "__main__":
    main()
