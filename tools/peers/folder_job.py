"""What the peers share: decode, run and write each picture of a folder, as a careful user's script would."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Maps = NDArray[np.float32]
"""[N, C, H, W] in [-1, 1]."""
Network = Callable[[Maps], Maps]

# As in Image.thumbnail: the JPEG decoder may reduce a picture to twice the wanted size.
DRAFT_MARGIN = 2


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    for name in ("model", "source", "destination"):
        result.add_argument(name, type=Path)
    result.add_argument("--cores", type=int, default=os.cpu_count())
    result.add_argument("--lanes", type=int, default=1, help="calls of the network at once")
    result.add_argument("--batch", type=int, default=1, help="pictures in a call; they must be of one size")
    result.add_argument("--short-side", type=int, help="scale each picture to this")
    result.add_argument("--multiple", type=int, default=1, help="pad each side to a multiple of this")
    result.add_argument("--alone", type=float, help="time the network alone, for this many seconds")
    return result


def translate(network: Network, channels: int, arguments: argparse.Namespace, threads: int) -> None:
    """Keeps `threads` batches going at once."""

    def load(paths: list[Path]) -> tuple[Maps, int, int]:
        pixels = np.stack([read(path, channels, arguments.short_side) for path in paths])
        count, height, width, _ = pixels.shape
        margins = (arguments.batch - count, -height % arguments.multiple, -width % arguments.multiple, 0)
        if any(margins):
            pixels = np.pad(pixels, [(0, margin) for margin in margins], "edge")
        return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 127.5 - 1, height, width

    def run(paths: list[Path]) -> None:
        maps, height, width = load(paths)
        maps = network(maps)[:, :, :height, :width]
        results = np.rint((maps.transpose(0, 2, 3, 1) + 1) * 127.5).clip(0, 255).astype(np.uint8)
        for path, result in zip(paths, results, strict=False):
            # Pillow's fastest level that still compresses.
            Image.fromarray(result.squeeze()).save(destination / f"{path.stem}.png", compress_level=1)

    paths, destination = sorted(arguments.source.iterdir()), arguments.destination
    batches = [paths[start : start + arguments.batch] for start in range(0, len(paths), arguments.batch)]
    if arguments.alone and batches:
        print(seconds_a_picture(network, load(batches[0])[0], arguments.lanes, arguments.alone))
        return
    destination.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, batches))


def read(path: Path, channels: int, short_side: int | None) -> NDArray[np.uint8]:
    mode = "L" if channels == 1 else "RGB"
    with Image.open(path) as image:
        if not short_side:
            return np.atleast_3d(np.asarray(image.convert(mode)))
        width, height = (round(side * short_side / min(image.size)) for side in image.size)
        image.draft(mode, (width * DRAFT_MARGIN, height * DRAFT_MARGIN))
        return np.atleast_3d(np.asarray(image.convert(mode).resize((width, height))))


def seconds_a_picture(network: Network, maps: Maps, lanes: int, seconds: float) -> float:
    from cyclegan_export.measure.timing import repeat  # A folder job must not pay for this import.

    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(network, [maps] * lanes))
        each_lane = pool.map(lambda _: repeat(lambda: network(maps), seconds), range(lanes))
        return float(1 / sum(1000 * len(maps) / np.mean(milliseconds) for milliseconds in each_lane))
