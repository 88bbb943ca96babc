"""Detects missing image data that Pillow would fill with black, or notice only after allocating the image."""

import os
import struct
from collections.abc import Iterator
from itertools import groupby
from typing import BinaryIO

from isal import isal_zlib
from PIL.ImageFile import ImageFile

from cyclegan_export.images.errors import convert_decoder_errors, make_damage_error, make_missing_rows_error

_BLOCK_BYTES = 1 << 20
_PNG_CHANNELS_BY_COLOR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# The left, top, column step and row step of each pass.
_ADAM7_PASSES = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_MAX_ROWS_PER_BYTE_BY_CODEC = {
    "zip": 516,  # Deflate compresses at most 1032:1, and a PNG row has at least 2 bytes.
    "bmp_rle": 64,  # A delta code of 4 bytes skips up to 255 rows.
}


def check_structure(file: BinaryIO, image: ImageFile) -> None:
    """Raise PictureError if `file` is evidently too short for its header `image`. Nothing is decoded."""
    if image.format == "GIF":
        _check_gif_trailer(file, is_looped="loop" in image.info)
    elif image.format in ("PNG", "BMP", "PPM"):
        # Pillow allocates 8 bytes for each declared row before it reads any.
        codec, _, offset, _ = image.tile[0]
        if image.height > (file.seek(0, os.SEEK_END) - offset) * _MAX_ROWS_PER_BYTE_BY_CODEC.get(codec, 1):
            raise make_missing_rows_error(image.height)


def may_lack_png_rows(image: ImageFile) -> bool:
    """Pillow leaves missing rows at zero, so most decoded images need no `check_png_data`."""
    last_row = image.crop((0, image.height - 1, image.width, image.height))
    return bool(image.info.get("interlace")) or not last_row.tobytes().strip(b"\0")


def check_png_data(file: BinaryIO, frame_count: int = 1) -> None:
    """Inflate each frame, without keeping the result, to count its bytes."""
    header = size = b""
    stream_count = 0
    for name, chunks in groupby(_iterate_png_chunks(file), key=lambda chunk: chunk[0]):
        blocks = (block for _, block in chunks)
        if name == b"IHDR":
            header = next(blocks)
            size = header[:8]
        elif name == b"fcTL":
            size = next(blocks)[4:12]
        else:
            if len(header) < 13 or len(size) < 8 or header[9] not in _PNG_CHANNELS_BY_COLOR_TYPE:
                raise make_damage_error("its IHDR or fcTL chunk is invalid")
            width, height = struct.unpack(">2I", size)
            expected_bytes = _compute_png_data_size(header, width, height)
            if _count_inflated_bytes(blocks, expected_bytes) < expected_bytes:
                raise make_missing_rows_error(height)
            stream_count += 1
    if stream_count < frame_count:
        raise make_damage_error(f"it has {stream_count:,} of the {frame_count:,} frames that it declares")


def _iterate_png_chunks(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """The type and body of each header and data chunk. A long body comes in several blocks."""
    offset = 8
    while file.seek(offset) and len(prefix := file.read(8)) == 8 and (name := prefix[4:]) != b"IEND":
        end = offset + 8 + int.from_bytes(prefix[:4])
        if name == b"fdAT":
            file.read(4)  # The sequence number.
        if name in (b"IHDR", b"fcTL", b"IDAT", b"fdAT"):
            while block := file.read(min(_BLOCK_BYTES, max(0, end - file.tell()))):
                yield name, block
        offset = end + 4


def _compute_png_data_size(header: bytes, width: int, height: int) -> int:
    bits_per_pixel = header[8] * _PNG_CHANNELS_BY_COLOR_TYPE[header[9]]
    return sum(
        len(range(top, height, row_step)) * (1 + (column_count * bits_per_pixel + 7) // 8)
        for left, top, column_step, row_step in (_ADAM7_PASSES if header[12] else [(0, 0, 1, 1)])
        if (column_count := len(range(left, width, column_step)))
    )


def _count_inflated_bytes(blocks: Iterator[bytes], max_bytes: int) -> int:
    """Stops early once the count exceeds `max_bytes`."""
    inflater, byte_count = isal_zlib.decompressobj(), 0
    for block in blocks:
        while not inflater.eof and byte_count <= max_bytes:
            with convert_decoder_errors():
                output_bytes = len(inflater.decompress(block, _BLOCK_BYTES))
            byte_count, block = byte_count + output_bytes, inflater.unconsumed_tail
            if not (block or output_bytes):
                break
    return byte_count


def _check_gif_trailer(file: BinaryIO, *, is_looped: bool) -> None:
    """A GIF has no frame count, so only its trailer shows that no frame of an animation is missing."""

    def skip_descriptor(size: int, flags_index: int) -> None:
        flags = int.from_bytes(file.read(size)[flags_index : flags_index + 1])
        if flags & 0x80:
            file.read(3 << (flags & 7) + 1)  # The color table.

    file.seek(0)
    skip_descriptor(13, 10)
    frame_count, ends_in_frame = 0, False
    while (introducer := file.read(1)) != b";":
        if not introducer:
            if frame_count == 1 and ends_in_frame and not is_looped:
                return  # A still image, whose missing rows the decoder reports.
            raise make_damage_error("the GIF trailer is missing")
        if introducer == b",":
            frame_count += 1
            skip_descriptor(9, 8)
        if introducer in b",!":
            ends_in_frame = introducer == b","
            file.read(1)  # The LZW code size or the extension label.
            while block_size := int.from_bytes(file.read(1)):
                file.read(block_size)
