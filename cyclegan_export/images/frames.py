"""A file's frames as they are stored, for every format but TIFF."""

import logging
import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from cyclegan_export.images import Pixels
from cyclegan_export.images.cicp import build_icc_profile, read_avif_profile
from cyclegan_export.images.depth import Deep, nominal_range
from cyclegan_export.images.errors import convert_decoder_errors, make_damage_error, make_missing_rows_error
from cyclegan_export.images.fit import RESAMPLING, fitted_size, to_image
from cyclegan_export.images.formats import open_header
from cyclegan_export.images.jpeg import decode_jpeg
from cyclegan_export.images.pixel_limit import check_pixel_count, raise_pillow_limit
from cyclegan_export.images.scale import Scale
from cyclegan_export.images.truncation import check_png_data, check_structure, may_lack_png_rows

SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

# A JPEG is decoded at no less than this many times the wanted size, which leaves the last step to our filter.
_DRAFT_MARGIN = 3
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}

# Without a handler, Python prints what these log about an odd file, which does not even name it.
for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


@dataclass
class Stored:
    """A decoded frame, not yet turned upright or converted."""

    content: Image.Image | Deep | Pixels
    orientation: int = 1
    profile: bytes | None = None


@dataclass
class Frame:
    """One picture in an open file, of which only the header has been read."""

    height: int
    width: int
    decode: Callable[[Scale | None], Stored]
    """May reduce the picture to the given scale, where that saves work."""
    reading_bytes: int = 0
    """A little above the measured peak of reading such a picture."""
    may_have_alpha: bool = True


def pillow_frames(file: BinaryIO, kind: str, scale: Scale | None, max_pixels: int) -> list[Frame]:
    with raise_pillow_limit(max_pixels):
        image = open_header(file, kind)
        with convert_decoder_errors():
            frame_count = getattr(image, "n_frames", 1)
    # An animated PNG may begin with a still for viewers that cannot play it.
    indices = range(int(image.info.get("default_image", 0)), frame_count)
    if not indices or (kind == "Png" and not image.tile):
        raise make_damage_error("it has no pixel data")
    _check_palette(image)
    check_structure(file, image)
    if kind == "Png" and frame_count > 1:  # Once for all frames. A still image is checked when it is decoded.
        check_pixel_count(image.height, image.width, None, max_pixels)
        check_png_data(file, frame_count)
    peak = _reading_bytes(image, scale) + file.seek(0, os.SEEK_END)
    alpha = image.has_transparency_data or len(indices) > 1
    return [
        Frame(image.height, image.width, partial(_decode, file, image, index), peak, alpha)
        for index in indices
    ]


def heif_frames(file: BinaryIO) -> list[Frame]:
    """The top-level pictures, without thumbnails, depth and gain maps. libheif turns them upright."""
    import pillow_heif

    def decode(image: Any, _: Scale | None) -> Stored:
        with convert_decoder_errors():
            content = image.to_pillow()
        profile = image.info.get("icc_profile")
        if not profile and (codes := image.info.get("nclx_profile")):
            profile = build_icc_profile(codes["color_primaries"], codes["transfer_characteristics"])
        return Stored(content, profile=profile)

    with convert_decoder_errors():
        images = pillow_heif.open_heif(file)
    return [
        Frame(
            image.size[1], image.size[0], partial(decode, image), 20 * math.prod(image.size), image.has_alpha
        )
        for image in images
    ]


def _reading_bytes(image: ImageFile, scale: Scale | None) -> int:
    pixels = image.height * image.width
    if image.format == "JPEG" and image.mode != "CMYK" and not image.info.get("progressive"):
        pixels //= _draft(image, scale)[0] ** 2 if scale else 1
    if image.format == "PPM" or (image.format == "PNG" and ";16" in str(image.tile[0].args)):
        return 32 * pixels
    return (20 if image.has_transparency_data or image.format == "WEBP" else 13) * pixels


def _decode(file: BinaryIO, image: ImageFile, index: int, scale: Scale | None) -> Stored:
    content = _jpeg(file, image, scale) if image.format == "JPEG" else _deep(file, image)
    if content is None:
        content = _load_frame(image, index)
        if image.format == "PNG" and not getattr(image, "is_animated", False) and may_lack_png_rows(image):
            check_png_data(file)
        if image.mode in ("I", "I;16"):
            content = Deep(np.atleast_3d(np.asarray(image)), "L", (0, 65535))
    profile = image.info.get("icc_profile")
    if not profile and image.format == "AVIF":
        profile = read_avif_profile(file)
    return Stored(content, orientation_of(image), profile)


def _load_frame(image: ImageFile, index: int) -> Image.Image:
    with raise_pillow_limit(image.height * image.width), convert_decoder_errors():
        image.seek(index)
        image.load()
    _check_palette(image)
    return image


def _check_palette(image: ImageFile) -> None:
    """Pillow asserts that the current frame has a palette if its mode is P."""
    if image.mode == "P" and image.palette is None:
        raise make_damage_error("it has no palette")


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, struct.error):
        return 1  # Viewers show a picture whose EXIF is damaged as it is stored.


def _jpeg(file: BinaryIO, image: ImageFile, scale: Scale | None) -> Image.Image | Pixels | None:
    """The picture, unless it is left to Pillow, whose copies hold the GIL and would keep a GPU waiting."""
    file.seek(0)
    data = file.read()
    if image.mode == "CMYK":
        decode_jpeg(data, "CMYK", (1, 1))  # Only to check it: Pillow knows which files invert their inks.
        return None
    colours = "GRAY" if image.mode == "L" else "RGB"
    if scale is None:
        return decode_jpeg(data, colours)
    step, height, width = _draft(image, scale)
    if step == 1:
        return decode_jpeg(data, colours)
    bottom, right = image.height / step, image.width / step
    draft = decode_jpeg(data, colours, (math.ceil(bottom), math.ceil(right)))
    return (
        None if draft is None else to_image(draft).resize((width, height), RESAMPLING, (0, 0, right, bottom))
    )


def _draft(image: ImageFile, scale: Scale) -> tuple[int, int, int]:
    """By how much a JPEG's decoder may reduce it, and its stored height and width under `scale`."""
    if orientation_of(image) in SIDEWAYS:
        width, height = fitted_size(image.width, image.height, scale)
    else:
        height, width = fitted_size(image.height, image.width, scale)
    # The decoder can skip the detail that a much smaller picture has no use for.
    excess = min(image.height / height, image.width / width) / _DRAFT_MARGIN
    return next((step for step in (8, 4, 2) if step <= excess), 1), height, width


def _deep(file: BinaryIO, image: ImageFile) -> Deep | None:
    """The samples of a PNG or PNM of more than 8 bits. Pillow keeps only 8 of a colour picture's."""
    if image.format not in ("PNG", "PPM"):
        return None
    shape = image.height, image.width, -1
    if image.format == "PNG" and not getattr(image, "is_animated", False):
        if ";16" not in str(image.tile[0].args):
            return None
        from imagecodecs import png_decode

        check_png_data(file)
        file.seek(0)
        with convert_decoder_errors():
            samples = png_decode(file.read()).reshape(shape)
        _load_frame(image, 0)  # Pillow reads an eXIf chunk that follows the pixel data only while decoding.
        return Deep(samples, _MODES[samples.shape[2]], nominal_range(samples))
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        arguments: Any = image.tile[0].args
        if (white := arguments[-1]) > 255:
            mode = "RGB" if image.mode == "RGB" else "L"
            file.seek(image.tile[0].offset)
            data_bytes = 2 * image.height * image.width * len(mode)
            if len(data := file.read(data_bytes)) < data_bytes:
                raise make_missing_rows_error(image.height)
            return Deep(np.frombuffer(data, ">u2").reshape(shape), mode, (0, white))
    return None
