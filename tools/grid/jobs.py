"""The jobs of the grid, and their pictures, which are made from the user's."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import cycle, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cyclegan_export.images.fit import fitted_size, to_image
from cyclegan_export.images.read import read_picture
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.spec import GeneratorSpec

Size = tuple[int, int]
"""Width and height."""

GRID = ("one", "hundred", "mixed", "photos", "large", "small", "network")
ASPECTS = (1, 4 / 3, 4 / 3, 3 / 2, 3 / 2, 16 / 9, 3 / 4, 2 / 3)
TILE = 256


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    sizes: tuple[Size, ...]
    folder: Path
    short_side: int | None = None
    """What the contestants scale the pictures to."""
    batch: int = 1
    """For the peers."""

    def network_sizes(self, spec: GeneratorSpec) -> list[Size]:
        """After scaling and padding."""
        scale = Scale(self.short_side) if self.short_side else None
        scaled = (fitted_size(height, width, scale) for width, height in self.sizes)
        return [(w + -w % spec.size_multiple, h + -h % spec.size_multiple) for h, w in scaled]


def make_job(
    name: str, pictures: list[Path], work: Path, side: int, limit: int | None = None, size: int | None = None
) -> Job:
    """`side` is the model's own size, and `size` the square that the job `folder` is cropped to."""
    if name == "folder" and not size:
        folder = work / name
        sizes = _copy(tuple(pictures[:limit]), folder)
        return Job(name, _title(sizes), sizes, folder)
    sizes = {
        "folder": ((size, size),) * len(pictures),
        "one": ((side, side),),
        "hundred": ((256, 256),) * 100,
        "mixed": mixed_sizes(100),
        "photos": ((4000, 3000),) * 12,
        "large": ((1024, 1024),),
        "small": ((32, 32),) * 10_000,
        "network": ((side, side),),
    }[name][:limit]
    folder = _draw(tuple(pictures), sizes, work)
    if name == "photos":
        return Job(name, f"{_title(sizes)}, scaled to {side}", sizes, folder, short_side=side)
    if name == "network":
        return Job(name, f"Network alone, a picture of {side}x{side}", sizes, folder)
    return Job(name, _title(sizes), sizes, folder, batch=min(16, len(sizes)) if name == "small" else 1)


def mixed_sizes(count: int) -> tuple[Size, ...]:
    """Cameras' and screens' shapes, with areas that differ ninefold and average that of 256x256."""
    random = np.random.default_rng(0)
    areas = 9 ** random.random(count)
    areas *= 256 * 256 / areas.mean()
    shapes = zip(areas, random.choice(ASPECTS, count), strict=True)
    return tuple((round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)) for area, aspect in shapes)


def _title(sizes: tuple[Size, ...]) -> str:
    width, height = sizes[0]
    shape = f"{width}x{height}" if len(set(sizes)) == 1 else "mixed sizes"
    return f"{len(sizes):,} picture{'s' * (len(sizes) > 1)} of {shape}"


@cache
def _copy(pictures: tuple[Path, ...], folder: Path) -> tuple[Size, ...]:
    folder.mkdir()
    sizes = []
    for number, path in enumerate(pictures):
        copy, shown = folder / f"{number:06}{path.suffix}", _shown(path)
        sizes.append(shown.size)
        with Image.open(path) as image:
            if np.array_equal(shown, image.convert("RGB")):
                shutil.copyfile(path, copy)
            else:  # The peers ignore colour profiles and EXIF rotation, so those are applied here.
                shown.save(copy.with_suffix(".png"))
    return tuple(sizes)


@cache
def _draw(pictures: tuple[Path, ...], sizes: tuple[Size, ...], work: Path) -> Path:
    folder = work / f"pictures{hash(sizes)}"
    folder.mkdir()
    sources = cycle(map(_shown, pictures))
    for number, size in enumerate(sizes):
        picture = _mosaic(sources, size) if min(size) >= 4 * TILE else ImageOps.fit(next(sources), size)
        picture.save(folder / f"{number:06}.jpg", quality=90)
    return folder


def _mosaic(sources: Iterator[Image.Image], size: Size) -> Image.Image:
    """An enlarged picture would be smooth, and far quicker to decode than a photograph."""
    mosaic = Image.new("RGB", size)
    for corner in product(*(range(0, side, TILE) for side in size)):
        mosaic.paste(ImageOps.fit(next(sources), (TILE, TILE)), corner)
    return mosaic


def _shown(path: Path) -> Image.Image:
    return to_image(read_picture(path).pixels)
