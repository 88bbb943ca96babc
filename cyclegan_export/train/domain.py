"""One domain's pictures: those to train on, and those held out to judge by."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from cyclegan_export.errors import CheckError, PictureError, UsageError
from cyclegan_export.files import digest
from cyclegan_export.images import Pixels
from cyclegan_export.images.fit import fit, resize
from cyclegan_export.images.listing import list_pictures
from cyclegan_export.images.read import measure_range, read_picture
from cyclegan_export.images.scale import Scale
from cyclegan_export.machine import cores
from cyclegan_export.progress import Progress
from cyclegan_export.train.recipe import Recipe

MOST_BYTES_IN_MEMORY = 2 << 30
MOST_HELD_OUT = 0.05
STAND_IN_SAMPLES = 4
MOST_LOST = 5
SLOW_TO_READ = 10_000


@dataclass
class Domain:
    pictures: list[Pixels | Callable[[], Pixels]]
    """At their loading size; one that does not fit in memory is a function that reads it again."""
    held_out: Pixels
    fingerprint: str
    """The same wherever the pictures are moved to."""
    value_range: tuple[float, ...] = ()
    warn: Callable[[str], None] = field(default=Progress().warn, repr=False)
    _lost: int = field(default=0, init=False)

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Pixels:
        picture = self.pictures[index]
        try:
            return picture() if callable(picture) else picture
        except PictureError as error:
            self._lost += 1
            if self._lost > MOST_LOST:
                raise CheckError(
                    f"Pictures keep vanishing, the last being {error}. Is their disk still there? "
                    "The same command resumes the run from its last save."
                ) from error
            self.warn(f"Left out from here on: {error}")
            self.pictures[index] = stand_in = self.pictures[0]  # The first is always in memory.
            return stand_in() if callable(stand_in) else stand_in

    def sample_center_crops(self, count: int, recipe: Recipe) -> list[Pixels]:
        """Return up to `count` evenly spaced training images, cropped like the held-out ones."""
        count = min(count, len(self))
        return [_centre(self[index * len(self) // count], recipe) for index in range(count)]


def read_domain(
    folder: Path, channels: int, value_range: tuple[float, ...], recipe: Recipe, progress: Progress
) -> Domain:
    """Decode every picture once, name those that are of no use, and keep as many as fit in memory."""
    if not folder.is_dir():
        raise UsageError(
            f"There is no folder {folder}. Give a DATA folder that holds trainA and trainB, "
            "or name two folders with --a and --b."
        )
    paths = list(list_pictures(folder, include=recipe.include, exclude=recipe.exclude))
    if len(paths) >= SLOW_TO_READ:
        progress.note(f"Reading {len(paths):,} pictures in {folder}.")
    bounds = (value_range[0], value_range[1]) if value_range else measure_range(paths)
    readers = [_Reader(path, channels, bounds, recipe) for path in paths]
    pictures: list[Pixels | Callable[[], Pixels]] = []
    fingerprint, bytes_held = hashlib.sha256(), 0
    with ThreadPoolExecutor(cores()) as threads:
        waiting = iter(readers)
        while some := list(islice(waiting, 8 * cores())):
            for reader, reading in [(reader, threads.submit(reader.with_digest)) for reader in some]:
                try:
                    pixels, content = reading.result()
                except PictureError as error:
                    progress.warn(f"Left out: {error}")
                    continue
                pictures.append(pixels if bytes_held < MOST_BYTES_IN_MEMORY else reader)
                bytes_held += pixels.nbytes
                fingerprint.update(content.encode())
    if not pictures:
        raise UsageError(f"{folder} holds no picture that can be trained on.")

    count = min(recipe.held_out, int(MOST_HELD_OUT * len(pictures)))
    # Evenly spread, whatever the seed, so that runs can be compared; never the first picture.
    chosen = [(2 * turn + 1) * len(pictures) // (2 * count) for turn in range(count)]
    samples = [pictures.pop(index) for index in reversed(chosen)] or pictures[:STAND_IN_SAMPLES]
    held_out = np.stack([_centre(sample() if callable(sample) else sample, recipe) for sample in samples])
    return Domain(pictures, held_out, fingerprint.hexdigest(), bounds or (), progress.warn)


@dataclass(frozen=True)
class _Reader:
    path: Path
    channels: int
    value_range: tuple[float, float] | None
    recipe: Recipe

    def __call__(self) -> Pixels:
        size = self.recipe.load_size
        scale = Scale(size) if size else None
        try:
            picture = read_picture(
                self.path, channels=self.channels, value_range=self.value_range, scale=scale
            )
        except PictureError as error:
            raise PictureError(f"{self.path}: {error}") from error
        if min(picture.pixels.shape[:2]) < self.recipe.crop_size:
            raise PictureError(f"{self.path}: smaller than crop_size ({self.recipe.crop_size})")
        return resize(picture.pixels, size, size) if size and not self.recipe.keep_aspect else picture.pixels

    def with_digest(self) -> tuple[Pixels, str]:
        return self(), digest(self.path)


def _centre(picture: Pixels, recipe: Recipe) -> Pixels:
    picture, size = fit(picture, recipe.scale), recipe.crop_size
    top, left = ((length - size) // 2 for length in picture.shape[:2])
    return picture[top : top + size, left : left + size]
