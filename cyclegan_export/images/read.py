"""Reads a picture as a viewer shows it: upright, in sRGB, with 8 bits a channel."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from cyclegan_export.errors import PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.images.colour import to_srgb
from cyclegan_export.images.depth import Deep, Range
from cyclegan_export.images.fit import RESAMPLING, fitted_size, to_array, to_image
from cyclegan_export.images.formats import identify
from cyclegan_export.images.frames import SIDEWAYS, Frame, heif_frames, pillow_frames
from cyclegan_export.images.pfm import list_pfm_frames
from cyclegan_export.images.pixel_limit import check_pixel_count, check_upscaling, default_max_pixels
from cyclegan_export.images.scale import Scale

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    """[H, W, C] at the scale that was asked for. What is wholly transparent is white."""
    alpha: Pixels | None
    """[H, W, 1] at the source's size, or None if the picture is opaque."""
    source_size: tuple[int, int]
    """The height and width that a viewer shows."""
    extent: Range | None = None
    """The least and greatest value of a picture of more than 8 bits."""
    clipped: bool = False
    """Whether those go beyond the range that it was read with."""


def read_picture(
    path: Path, *, channels: int = 3, value_range: Range | None = None, scale: Scale | None = None
) -> Picture:
    """The first frame of a file, or a PictureError that says why not."""
    with explained(), path.open("rb") as file:
        return read_frame(list_frames(file, scale=scale)[0], channels, value_range, scale)


def list_frames(file: BinaryIO, *, scale: Scale | None = None, max_pixels: int | None = None) -> list[Frame]:
    """The frames or pages in `file`, none of them decoded yet and none above the pixel limit."""
    kind, max_pixels = identify(file), max_pixels or default_max_pixels()
    if kind == "Tiff":
        from cyclegan_export.images.tiff import tiff_frames

        frames = tiff_frames(file)
    elif kind == "Heif":
        frames = heif_frames(file)
    elif kind == "Pfm":
        frames = list_pfm_frames(file)
    else:
        frames = pillow_frames(file, kind, scale, max_pixels)
    for frame in frames:
        check_size(frame, scale, max_pixels)
    return frames


def check_size(frame: Frame, scale: Scale | None, max_pixels: int | None) -> None:
    check_pixel_count(frame.height, frame.width, scale, max_pixels or default_max_pixels())


def read_frame(frame: Frame, channels: int, value_range: Range | None, scale: Scale | None) -> Picture:
    stored = frame.decode(scale)
    image, orientation, profile = stored.content, stored.orientation, stored.profile
    del stored  # So that each copy of a large picture goes as soon as the next is made.
    extent, clipped = None, False
    size = (frame.width, frame.height) if orientation in SIDEWAYS else (frame.height, frame.width)
    if scale and orientation in SIDEWAYS:  # The header check used the stored size.
        check_upscaling(*size, scale)
    height, width = fitted_size(*size, scale)
    if isinstance(image, np.ndarray):
        if image.shape == (height, width, channels) and orientation == 1 and not profile:
            return Picture(image, None, size)
        image = to_image(image)
    elif isinstance(image, Deep):
        extent, clipped = image.extent, value_range is not None and image.exceeds(value_range)
        image = image.to_image(value_range)
    image = to_srgb(image, profile, channels)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    alpha = to_array(image.getchannel("A")) if image.mode.endswith("A") else None
    if image.size != (width, height):
        image = image.resize((width, height), RESAMPLING)
    pixels = to_array(image)
    if alpha is not None:
        # Colours that nobody can see would still sway the network's norms.
        pixels = np.where(pixels[:, :, -1:] == 0, np.uint8(255), pixels[:, :, :-1])
    return Picture(pixels, alpha, size, extent, clipped)


def measure_range(paths: Iterable[Path]) -> Range | None:
    """The least and greatest value in the 16-bit and float pictures among `paths`, if any has a range."""
    low, high = np.inf, -np.inf
    for path in paths:
        with suppress(PictureError), explained(), path.open("rb") as file:
            if _may_be_deep(file) and isinstance(deep := list_frames(file)[0].decode(None).content, Deep):
                low, high = min(low, deep.extent[0]), max(high, deep.extent[1])
    return (low, high) if low < high else None


@contextmanager
def explained() -> Iterator[None]:
    """Convert I/O and allocation failures to PictureError. Any other exception is a bug, and propagates."""
    try:
        yield
    except MemoryError as error:
        raise PictureError("there is not enough memory to decode it") from error
    except OSError as error:
        if not error.strerror:
            raise
        raise PictureError(f"it cannot be read ({error.strerror})") from error


def _may_be_deep(file: BinaryIO) -> bool:
    kind = identify(file)
    png_bit_depth = file.read(25)[24:]
    file.seek(0)
    return kind in ("Tiff", "Ppm", "Pfm") or (kind == "Png" and png_bit_depth == b"\x10")
