"""Brings a picture to the size that a network works at."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from cyclegan_export.images import Pixels
from cyclegan_export.images.scale import Scale

RESAMPLING = Image.Resampling.BICUBIC
STRIP_PIXELS = 1 << 20


def fitted_size(height: int, width: int, scale: Scale | None) -> tuple[int, int]:
    """The height and width that `scale` gives a picture."""
    if scale is None:
        return height, width
    ratio = scale.pixels / (width if scale.side == "width" else min(height, width))
    return max(1, round(height * ratio)), max(1, round(width * ratio))


def fit(pixels: Pixels, scale: Scale | None) -> Pixels:
    return resize(pixels, *fitted_size(pixels.shape[0], pixels.shape[1], scale))


def resize(pixels: Pixels, height: int, width: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    return to_array(to_image(pixels).resize((width, height), RESAMPLING))


def to_image(pixels: Pixels) -> Image.Image:
    """One to four channels are grey, grey with alpha, RGB and RGBA."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def to_array(image: Image.Image) -> Pixels:
    width, height = image.size
    if height * width <= STRIP_PIXELS:
        return np.array(image).reshape(height, width, -1)
    # On its way to an array, Pillow makes two more copies of what it is given.
    pixels = np.empty((height, width, len(image.getbands())), np.uint8)
    for top, bottom in strips(height, width):
        pixels[top:bottom] = np.asarray(image.crop((0, top, width, bottom))).reshape(bottom - top, width, -1)
    return pixels


def strips(height: int, width: int) -> Iterator[tuple[int, int]]:
    """The top and bottom of each of the strips in which a large picture is copied."""
    rows = max(1, STRIP_PIXELS // width)
    return ((top, min(top + rows, height)) for top in range(0, height, rows))
