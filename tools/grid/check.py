"""Holds the pictures of a cell against those of a peer in fp32."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from cyclegan_export.backends import Precision
from cyclegan_export.images import Pixels
from cyclegan_export.images.fit import to_image
from cyclegan_export.images.read import read_picture
from cyclegan_export.images.scale import Scale
from cyclegan_export.prepare.parity import Parity, measure_parity
from grid.cell import Cell
from grid.race import run

SCALED_SAMPLES = 2
LEAST_SCALING_PSNR = 45


def check(cell: Cell, names: list[str], peer: str) -> tuple[dict[str, Parity], float | None]:
    """Each contestant's distance from `peer`, and that of cgx's scaling from Pillow's plain one, in dB."""
    source, scaling_psnr = cell.job.folder, None
    if cell.job.short_side:
        # Each drafts a JPEG in its own way, and the network magnifies that. So the two steps are held apart.
        source = cell.scratch / "scaled"
        scaling_psnr = scale_as_cgx(cell.job.folder, Scale(cell.job.short_side), source)
    expected = cell.scratch / peer
    if cell.job.short_side or cell.precision != "fp32":
        plain = replace(cell, precision="fp32", cold=False, scratch=cell.scratch / "reference")
        run(plain, peer, source)
        expected = plain.scratch / peer
    files = [f"{path.stem}.png" for path in source.iterdir()]
    return {n: parity(cell.scratch / n, expected, files, cell.precision) for n in names}, scaling_psnr


def parity(actual: Path, expected: Path, files: list[str], precision: Precision) -> Parity:
    def pictures(folder: Path) -> Iterator[Pixels]:
        for file in files:
            with Image.open(folder / file) as image:
                yield np.asarray(image.convert("RGB"))[None]

    return measure_parity(pictures(actual), pictures(expected), precision)


def scale_as_cgx(source: Path, scale: Scale, destination: Path) -> float:
    """Save the first pictures as cgx scales them, and return the worst PSNR against a full decoding."""
    destination.mkdir()
    ours, plain = [], []
    for path in sorted(source.iterdir())[:SCALED_SAMPLES]:
        scaled = to_image(read_picture(path, scale=scale).pixels)
        scaled.save(destination / f"{path.stem}.png")
        ours.append(np.asarray(scaled)[None])
        with Image.open(path) as image:
            plain.append(np.asarray(image.resize(scaled.size, Image.Resampling.BICUBIC))[None])
    return measure_parity(ours, plain, "fp32").psnr
