"""A TIFF's pages as they are stored. Pillow cannot read float colour, and keeps 8 bits of 16."""

import logging
import math
import threading
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from cyclegan_export.errors import PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.images.depth import Deep, nominal_range
from cyclegan_export.images.errors import convert_decoder_errors, make_damage_error, make_missing_rows_error
from cyclegan_export.images.frames import Frame, Stored
from cyclegan_export.images.scale import Scale

_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_ALPHAS: dict[int, str] = {EXTRASAMPLE.UNASSALPHA: "A", EXTRASAMPLE.ASSOCALPHA: "a"}


class _PaddingDetector(logging.Handler):
    """tifffile pads a strip or tile that decompresses to too few bytes, and reports that only to its log."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.thread_state = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().endswith("padded"):
            self.thread_state.is_padded = True


_padding_detector = _PaddingDetector()
logging.getLogger("tifffile").addHandler(_padding_detector)


def tiff_frames(file: BinaryIO) -> list[Frame]:
    """The pages, without thumbnails, masks and a pyramid's smaller levels."""
    with convert_decoder_errors():
        tiff = TiffFile(file, name="picture")
        pages = [page.aspage() for page in tiff.pages]
    for page in pages:
        _check_tags(page)
    if not pages or _is_cut_off(tiff, pages):
        raise make_damage_error("some of its pages are missing")
    if any(page.photometric == PHOTOMETRIC.CFA for page in pages) or tiff.is_dng:
        raise PictureError("it is a camera's raw file; develop it first")
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    pages = [page for page in pages if not _is_level_of(page, pages[0])]
    planes = _planes_after_one_header(tiff)
    return [
        Frame(
            page.imagelength,
            page.imagewidth,
            partial(_decode, page, _mode(page), plane),
            _reading_bytes(page),
            bool(page.extrasamples),
        )
        for page in pages
        for plane in range(planes)
    ]


def _check_tags(page: TiffPage) -> None:
    """tifffile does not validate these, so a damaged tag can have any type and value."""
    sizes = page.imagelength, page.imagewidth, page.imagedepth, page.samplesperpixel
    integers = (
        *sizes,
        page.tilewidth,
        page.subfiletype,
        page.photometric,
        *page.dataoffsets,
        *page.databytecounts,
    )
    if not all(isinstance(value, int | np.integer) for value in integers) or min(sizes) < 1:
        raise make_damage_error("its size, color or offset tags are invalid")


def _reading_bytes(page: TiffPage) -> int:
    return 8 * page.imagelength * page.imagewidth + 3 * page.nbytes


def _planes_after_one_header(tiff: TiffFile) -> int:
    """MetaMorph, and ImageJ beyond 4 GB, save a stack as one page with the other planes right behind it."""
    if len(tiff.pages) > 1 or not (tiff.is_imagej or tiff.is_stk or tiff.is_shaped):
        return 1
    page = tiff.pages.first
    with convert_decoder_errors():
        series_size, metadata = tiff.series[0].size, tiff.imagej_metadata or {}
    planes = max(1, series_size // page.size)
    # The series of a truncated stack has only the first plane.
    if page.samplesperpixel == 1 and isinstance(metadata.get("images"), int):
        planes = max(planes, metadata["images"])
    if planes > 1 and not (
        page.is_final and page.dataoffsets[0] + planes * page.nbytes <= tiff.filehandle.size
    ):
        raise make_damage_error(f"some of its {planes} planes are missing")
    return planes


def _is_cut_off(tiff: TiffFile, pages: list[TiffPage]) -> bool:
    """tifffile only logs this, and goes on with the pages that it could find."""
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    is_last_page = file.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
    return not is_last_page or any(
        not (page.dataoffsets and page.databytecounts)
        or max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > file.size
        for page in pages
    )


def _is_level_of(page: TiffPage, first: TiffPage) -> bool:
    """Slide scanners do not mark their levels, which follow a tiled page and have its proportions."""
    ratio = page.imagewidth / first.imagewidth
    return first.is_tiled and ratio < 0.75 and abs(page.imagelength - first.imagelength * ratio) <= 2


def _mode(page: TiffPage) -> str:
    mode = _MODES.get(page.photometric)
    if mode is None:
        kind = getattr(page.photometric, "name", page.photometric)
        raise PictureError(f"its colours are of the kind {kind}; save it as grey or RGB")
    if mode == "YCbCr" and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
        mode = "RGB"  # The JPEG decoder converts.
    if mode in ("L", "RGB") and len(page.extrasamples) == 1:
        mode += _ALPHAS.get(page.extrasamples[0], "")
    bands = page.samplesperpixel * page.imagedepth
    if mode == "RGB" and page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,):
        bands -= 1  # RGBX: viewers ignore the fourth sample.
    if bands != Image.getmodebands(mode):
        raise PictureError(
            f"it is a TIFF of {bands} bands, which have no one meaning; save the ones to use as grey or RGB"
        )
    return mode


def _read_samples(page: TiffPage, plane: int) -> NDArray[Any]:
    """The stored samples as [H, W, C]. tifffile would fill missing rows with zeros."""
    with convert_decoder_errors():
        segment_count, is_contiguous = math.prod(page.chunked), page.is_contiguous
    if is_contiguous:
        has_all_rows = not 0 < sum(page.databytecounts) < page.nbytes  # Some writers leave the count at 0.
    else:
        has_all_rows = min(len(page.dataoffsets), len(page.databytecounts)) >= segment_count
    if not has_all_rows:
        raise make_missing_rows_error(page.imagelength)
    _padding_detector.thread_state.is_padded = False
    with convert_decoder_errors():
        if plane:
            file, dtype = page.parent.filehandle, np.dtype(page.dtype).newbyteorder(page.parent.byteorder)
            file.seek(page.dataoffsets[0] + plane * page.nbytes)
            stored = file.read_array(dtype, page.size).reshape(page.shaped)
        else:
            stored = page.asarray(squeeze=False, maxworkers=1)
    if _padding_detector.thread_state.is_padded:
        raise make_missing_rows_error(page.imagelength)
    return np.moveaxis(stored, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _decode(page: TiffPage, mode: str, plane: int, _: Scale | None) -> Stored:
    samples = _read_samples(page, plane)[:, :, : Image.getmodebands(mode)]
    bits, inverted = page.bitspersample, page.photometric == PHOTOMETRIC.MINISWHITE
    if samples.dtype.kind == "c":
        raise PictureError("its values are complex numbers; save their magnitude")
    content: Image.Image | Deep | Pixels
    if mode == "P":
        colours: Any = page.colormap
        if np.shape(colours)[:-1] != (3,) or samples.max() >= colours.shape[1] or samples.min() < 0:
            raise make_damage_error("its color map does not cover its values")
        # The standard says 16 bits, but some programs write 8.
        colours = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        content = Image.fromarray(colours.T[samples[:, :, 0].astype(np.uint16)])
    elif bits <= 8 and samples.dtype.kind in "bu":
        levels = samples.astype(np.uint8, copy=False)
        levels *= np.uint8(255 // (2**bits - 1))
        if inverted:
            levels[:, :, 0] ^= 255
        levels = np.ascontiguousarray(levels)
        plain = mode in ("L", "RGB")
        content = levels if plain else Image.frombytes(mode, (page.imagewidth, page.imagelength), levels.data)
    elif mode in ("YCbCr", "LAB"):
        raise PictureError(f"it is {mode} of {bits} bits; save it as RGB")
    else:
        content = Deep(samples, mode, nominal_range(samples, bits), inverted)
    orientation, profile = page.tags.valueof("Orientation"), page.iccprofile
    return Stored(
        content,
        int(orientation) if isinstance(orientation, int) else 1,
        profile if isinstance(profile, bytes) else None,
    )
