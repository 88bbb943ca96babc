"""Decodes a JPEG straight into an array, and notices damage that Pillow would paint over in grey."""

import re

import simplejpeg

from cyclegan_export.images import Pixels
from cyclegan_export.images.errors import make_damage_error

_DAMAGE = re.compile(r"premature end|bad \w+ code|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
# Some cameras leave a few bytes after the last block, or fill a buffer up with zeros.
_MOST_STRAY_BYTES = 64
_ZERO_FILL = bytes(16) + b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)


def decode_jpeg(data: bytes, colours: str, least_size: tuple[int, int] = (0, 0)) -> Pixels | None:
    """Whole, or in the fewest eighths that give `least_size`. None for a sound but unusual file."""
    height, width = least_size
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(data, colours, min_height=height, min_width=width)
    except ValueError as error:
        left_over = _LEFT_OVER.search(str(error))
        out_of_step = left_over and int(left_over[1]) > _MOST_STRAY_BYTES and _ZERO_FILL not in data
        if out_of_step or _DAMAGE.search(str(error)):
            raise make_damage_error(error) from error
        # The decoder stops at its first warning, so one about the header would hide damage in the scan.
        if (normalized := _normalize_header(data)) != data:
            decode_jpeg(normalized, colours, (1, 1))
        return None
    return pixels


def _normalize_header(data: bytes) -> bytes:
    """`data` without stray bytes and APPn segments before its first scan, and with valid SOS parameters."""
    segments, offset, is_sequential = [data[:2]], 2, False
    while match := _SEGMENT.search(data, offset):
        marker, offset = match[1][0], match.start(2) + max(2, int.from_bytes(match[2]))
        segment = data[match.start() : offset]
        is_sequential |= marker in (0xC0, 0xC1)
        if marker == 0xDA:
            # Some phones write zeros for the spectral selection, which a sequential scan does not use.
            if is_sequential and len(segment) >= 10:
                segment = segment[:-3] + b"\x00\x3f\x00"
            return b"".join([*segments, segment, data[offset:]])
        if marker < 0xE0:
            segments.append(segment)
    return data
