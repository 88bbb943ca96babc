"""A PNG encoder several times as fast as Pillow's, for files a few percent larger.

It uses one filter for every row and ISA-L's deflate, and holds the GIL for almost none of its time.
"""

import struct
from collections.abc import Iterator

import numpy as np
from isal import isal_zlib

from cyclegan_export.images import Pixels
from cyclegan_export.images.fit import strips

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_FILTER_UP = 2


def png_parts(pixels: Pixels, comment: str = "") -> Iterator[bytes]:
    """A file's bytes, made a strip at a time."""
    height, width, channels = pixels.shape
    yield _SIGNATURE
    yield from _chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0))
    if comment:
        yield from _chunk(b"tEXt", b"Comment\0" + comment.encode("latin-1"))
    deflate = isal_zlib.compressobj(1)
    for top, bottom in strips(height, width):
        rows = pixels[top:bottom].reshape(bottom - top, -1)
        filtered = np.empty((len(rows), 1 + width * channels), np.uint8)
        filtered[:, 0] = _FILTER_UP
        filtered[0, 1:] = rows[0] - pixels[top - 1].ravel() if top else rows[0]
        np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
        yield from _chunk(
            b"IDAT", deflate.compress(filtered.data) + (deflate.flush() if bottom == height else b"")
        )
    yield from _chunk(b"IEND", b"")


def leading_comment(start: bytes) -> str | None:
    """The comment, if it lies where `png_parts` puts it. Pillow would take five times as long to find it."""
    end = 41 + int.from_bytes(start[33:37])
    if start.startswith(_SIGNATURE) and start[37:49] == b"tEXtComment\0" and end <= len(start):
        return start[49:end].decode("latin-1")
    return None


def _chunk(name: bytes, body: bytes) -> tuple[bytes, ...]:
    checksum = isal_zlib.crc32(body, isal_zlib.crc32(name))
    return len(body).to_bytes(4), name, body, checksum.to_bytes(4)
