"""Writes a picture, with one comment as all its metadata, and reads that comment back."""

import html
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from cyclegan_export.errors import PictureError, UsageError
from cyclegan_export.files import atomic, write_file
from cyclegan_export.images import Pixels
from cyclegan_export.images.errors import convert_decoder_errors
from cyclegan_export.images.fit import STRIP_PIXELS, to_image
from cyclegan_export.images.formats import identify, open_header
from cyclegan_export.images.pixel_limit import raise_pillow_limit
from cyclegan_export.images.png import leading_comment, png_parts
from cyclegan_export.images.read import explained, list_frames

WRITABLE = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG", "webp": "WebP", "tif": "TIFF", "tiff": "TIFF"}

_LONGEST_SIDES = {"JPEG": 65500, "WebP": 16383}
_MAX_OUTPUT_PIXELS = 1 << 62  # Only headers are read here, of outputs made under any --max-pixels.
_TRAILERS = {"Png": b"IEND\xaeB`\x82", "Jpeg": b"\xff\xd9"}
# A little above the measured peaks, without and with alpha.
_BYTES_A_PIXEL = {"PNG": (1, 1), "JPEG": (8, 13), "TIFF": (12, 14), "WebP": (24, 44)}
_XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:source>{}</dc:source>'
    "</rdf:Description></rdf:RDF></x:xmpmeta>"
)


def write_picture(path: Path, pixels: Pixels, comment: str = "") -> None:
    """Write [H, W, C] atomically, in the format that the suffix names."""
    if pixels.shape[0] * pixels.shape[1] <= STRIP_PIXELS:
        write_file(path, encode(pixels, path.suffix[1:], comment))
        return
    with atomic(path) as partial, partial.open("wb") as file:
        file.writelines(_parts(pixels, path.suffix[1:], comment))


def writing_bytes(suffix: str, pixels: int, *, alpha: bool) -> int:
    """The memory that `write_picture` takes, beyond the picture itself."""
    return pixels * _BYTES_A_PIXEL[WRITABLE[suffix.lower()]][alpha]


def encode(pixels: Pixels, suffix: str, comment: str = "") -> bytes:
    """A file's bytes. The last of two or four channels is alpha, which a JPEG shows over white."""
    return b"".join(_parts(pixels, suffix, comment))


def _parts(pixels: Pixels, suffix: str, comment: str) -> Iterable[bytes]:
    kind = WRITABLE.get(suffix.lower())
    if kind is None:
        raise UsageError(f"cgx cannot write .{suffix} pictures. Use one of: {', '.join(WRITABLE)}.")
    if kind == "PNG":
        return png_parts(pixels, comment)
    image = to_image(pixels)
    if kind in _LONGEST_SIDES and max(image.size) > _LONGEST_SIDES[kind]:
        raise PictureError(f"a {kind} has at most {_LONGEST_SIDES[kind]:,} pixels a side; use --format png")
    if kind == "JPEG" and image.has_transparency_data:
        white = Image.new(image.mode[:-1], image.size, "white")
        white.paste(image.convert(white.mode), mask=image)
        image = white
    settings: dict[str, dict[str, Any]] = {
        "JPEG": {"quality": 95, "subsampling": "4:4:4", "comment": comment},
        "WebP": {"quality": 95, "xmp": comment and _XMP.format(html.escape(comment, quote=False)).encode()},
        "TIFF": {"compression": "tiff_adobe_deflate", "tiffinfo": {317: 2}, "description": comment},
    }
    buffer = io.BytesIO()
    image.save(buffer, kind, **settings[kind])
    return [buffer.getvalue()]


def is_complete(path: Path) -> bool:
    """Whether a file from `write_picture` still has its end. The pixel data is not read."""
    try:
        with explained(), path.open("rb") as file:
            kind = identify(file)
            if trailer := _TRAILERS.get(kind):
                file.seek(-len(trailer), os.SEEK_END)
                return file.read() == trailer
            return bool(list_frames(file, max_pixels=_MAX_OUTPUT_PIXELS))
    except PictureError:
        return False


def read_comment(path: Path) -> str:
    """What `write_picture` was given, from the header alone; empty if there is none. Raises PictureError."""
    with explained(), path.open("rb") as file:
        if comment := leading_comment(file.peek()):
            return comment
        kind = identify(file)
        if kind not in ("Png", "Jpeg", "WebP", "Tiff"):
            return ""
        with raise_pillow_limit(_MAX_OUTPUT_PIXELS):
            image = open_header(file, kind)
        if kind == "Tiff":
            with convert_decoder_errors():
                return str(image.getexif().get(ExifTags.Base.ImageDescription, ""))
    if kind == "WebP":
        found = re.search(rb"<dc:source>(.*)</dc:source>", image.info.get("xmp", b""))
        return html.unescape(found[1].decode("latin-1")) if found else ""
    return str(
        image.info.get("Comment", "") if kind == "Png" else image.info.get("comment", b"").decode("latin-1")
    )
