"""The formats that cgx reads. A suffix says that a file is a picture; its first bytes say of which kind."""

import re
from importlib import import_module
from typing import BinaryIO

from PIL.ImageFile import ImageFile

from cyclegan_export.errors import PictureError
from cyclegan_export.images.errors import convert_decoder_errors

SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "jpg jpeg jpe jfif mpo",
        "png apng",
        "webp",
        "tif tiff",
        "bmp",
        "gif",
        "pbm pgm ppm pnm pfm",
        "avif",
        "heic heif hif",
    )
    for suffix in suffixes.split()
)

# Except for Heif and Pfm, the names are those of Pillow's plugins.
_SIGNATURES = re.compile(
    rb"""(?P<Jpeg> \xff\xd8\xff )
       | (?P<Png>  \x89PNG )
       | (?P<WebP> RIFF....WEBP )
       | (?P<Tiff> II[*+]\x00 | MM\x00[*+] )
       | (?P<Avif> ....ftyp (....)*? avi[fs] )
       | (?P<Heif> ....ftyp (he[iv][cxms] | m[is]f1) )
       | (?P<Bmp>  BM )
       | (?P<Gif>  GIF8 )
       | (?P<Pfm>  P[fF]\s )
       | (?P<Ppm>  P[1-6]\s )""",
    re.VERBOSE | re.DOTALL,
)


def identify(file: BinaryIO) -> str:
    """The format of the picture in `file`."""
    start = file.read(40)
    file.seek(0)
    if match := _SIGNATURES.match(start):
        return str(match.lastgroup)
    if not start:
        raise PictureError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise PictureError("it is a Git LFS pointer, not the picture; run `git lfs pull`")
    raise PictureError("it is not a JPEG, PNG, WebP, TIFF, BMP, GIF, PNM, AVIF or HEIC picture")


def open_header(file: BinaryIO, kind: str) -> ImageFile:
    """Like `Image.open`, but for the one format `kind`.

    A JPEG opened this way is its main picture alone, without the gain or depth map that a phone appends.
    """
    image_class: type[ImageFile] = getattr(import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")
    with convert_decoder_errors():
        return image_class(file)
