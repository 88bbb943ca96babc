import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from cyclegan_export.errors import PictureError
from cyclegan_export.images import frames, read, tiff
from cyclegan_export.images.read import list_frames
from tests.images.test_read import DEEP, LOSS, RAMP, animation, encoded, frames_of

NOISE = np.random.default_rng(0).integers(0, 256, (64, 56, 3), np.uint8)


def encode_png_chunk(name, body):
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


def encode_png(width, height, stream, bit_depth=8, color_type=2, interlace=0):
    header = struct.pack(">2I5B", width, height, bit_depth, color_type, 0, 0, interlace)
    chunks = (b"IHDR", header), (b"IDAT", stream[:5]), (b"IDAT", stream[5:]), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks)


def serialize_rows(pixels):
    return [b"\0" + row.tobytes() for row in pixels if row.size]


def replace_bytes(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


@pytest.mark.parametrize("row_count", [0, 32, 63])
@pytest.mark.parametrize("bit_depth", [8, 16])
def test_png_with_missing_rows_is_rejected(row_count, bit_depth):
    rows = serialize_rows(NOISE.repeat(bit_depth // 8, axis=2))
    assert np.array_equal(frames_of(encode_png(56, 64, zlib.compress(b"".join(rows)), bit_depth))[0], NOISE)
    with pytest.raises(PictureError, match=r"(pixel data|image file) is truncated"):
        frames_of(encode_png(56, 64, zlib.compress(b"".join(rows[:row_count])), bit_depth))


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (5, 9), (64, 56)])
def test_interlaced_png_needs_every_pass(size):
    pixels = NOISE[: size[0], : size[1]]
    passes = [pixels[::8, ::8], pixels[::8, 4::8], pixels[4::8, ::4], pixels[::4, 2::4]]
    passes += [pixels[2::4, ::2], pixels[::2, 1::2], pixels[1::2]]
    rows = [row for subimage in passes for row in serialize_rows(subimage)]
    complete, truncated = (
        encode_png(*size[::-1], zlib.compress(b"".join(rows[:end])), interlace=1) for end in (None, -1)
    )
    assert np.array_equal(frames_of(complete)[0], pixels)
    with pytest.raises(PictureError, match="truncated"):
        frames_of(truncated)


def test_highly_compressed_png_is_read():
    stream = zlib.compress(bytes(2 * 600_000), 9)
    assert frames_of(encode_png(1, 600_000, stream, color_type=0))[0].shape == (600_000, 1, 3)


def test_png_with_a_changed_pixel_fails_its_checksum():
    stream = zlib.compress(b"".join(serialize_rows(NOISE)), 0)
    with pytest.raises(PictureError, match="damaged"):
        frames_of(encode_png(56, 64, replace_bytes(stream, 100, bytes([stream[100] ^ 1]))))


def test_apng_with_missing_rows_in_a_later_frame_is_rejected():
    data = encoded(NOISE, "png", save_all=True, append_images=[Image.fromarray(255 - NOISE)])
    start = data.index(b"fdAT")
    body = data[start + 4 : start + 8] + zlib.compress(b"".join(serialize_rows(NOISE[:32])))
    with pytest.raises(PictureError, match="truncated"):
        frames_of(data[: start - 4] + encode_png_chunk(b"fdAT", body) + encode_png_chunk(b"IEND", b""))


def test_apng_that_declares_missing_frames_is_rejected_before_they_are_listed():
    data = animation("png")[1]
    control_chunk = encode_png_chunk(b"acTL", struct.pack(">2I", 2_000_000, 0))
    with pytest.raises(PictureError, match="3 of the 2,000,000 frames"):
        list_frames(io.BytesIO(replace_bytes(data, data.index(b"acTL") - 4, control_chunk)))


@pytest.mark.parametrize(
    "data",
    [
        encode_png(1, 200_000_000, zlib.compress(bytes(4))),
        replace_bytes(encoded(NOISE[:1, :1], "bmp"), 22, (200_000_000).to_bytes(4, "little")),
        b"P6 1 200000000 255\n123",
        b"PF 1 200000000 -1\n" + bytes(12),
    ],
    ids=["png", "bmp", "ppm", "pfm"],
)
def test_tiny_file_with_a_huge_height_is_rejected_before_decoding(data):
    with pytest.raises(PictureError, match="truncated; the header declares 200,000,000 rows"):
        list_frames(io.BytesIO(data))


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA"])
def test_png_of_any_mode_with_one_missing_row_is_rejected(mode):
    data = encoded(Image.fromarray(NOISE).convert(mode), "png")
    header = encode_png_chunk(b"IHDR", struct.pack(">2I", 56, 65) + data[24:29])
    with pytest.raises(PictureError, match="truncated; the header declares 65 rows"):
        frames_of(replace_bytes(data, 8, header))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "packbits", "jpeg"])
@pytest.mark.parametrize("layout", [{"rowsperstrip": 64}, {"rowsperstrip": 16}, {"tile": (16, 16)}])
def test_tiff_with_missing_rows_is_rejected(compression, layout):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, NOISE, compression=compression, metadata=None, **layout)
    buffer.seek(0)
    with tifffile.TiffFile(buffer) as file:
        file.pages[0].tags["ImageLength"].overwrite(72)
        if layout == {"rowsperstrip": 64}:
            file.pages[0].tags["RowsPerStrip"].overwrite(72)
    with pytest.raises(PictureError, match="damaged"):
        frames_of(buffer.getvalue() + bytes(5000))


@pytest.mark.parametrize("quirk", ["stray bytes", "JFIF version", "SOS parameters"])
def test_jpeg_header_warning_does_not_hide_missing_rows(quirk):
    original = encoded(NOISE, "jpeg")
    data = {
        "stray bytes": original[:20] + b"abc" + original[20:],
        "JFIF version": replace_bytes(original, 11, b"\x07"),
        "SOS parameters": replace_bytes(original, original.index(b"\xff\xda") + 11, bytes(3)),
    }[quirk]
    assert np.array_equal(frames_of(data)[0], Image.open(io.BytesIO(original)))
    with pytest.raises(PictureError, match="premature end"):
        frames_of(replace_bytes(data, data.index(b"\xff\xc0") + 5, (128).to_bytes(2)))


def test_gif_truncated_between_frames_is_rejected():
    data = animation("gif")[1]
    assert len(frames_of(data + b"trailing bytes")) == 3
    with pytest.raises(PictureError, match="trailer is missing"):
        frames_of(data[: data.rindex(b",\0\0\0\0\x38\0\x28\0")])  # The last image descriptor.


@pytest.mark.parametrize(
    ("module", "function", "kind"),
    [(frames, "_reading_bytes", "jpeg"), (read, "to_srgb", "png"), (tiff, "_mode", "tiff")],
)
def test_internal_error_is_not_reported_as_damage(monkeypatch, module, function, kind):
    monkeypatch.setattr(module, function, lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        frames_of(encoded(NOISE, kind))


@pytest.mark.parametrize("kind", [*LOSS, "16-bit png", "16-bit tiff", "16-bit pnm"])
@pytest.mark.filterwarnings("ignore")
def test_corrupt_header_raises_only_picture_error(monkeypatch, kind):
    monkeypatch.setenv("CGX_MAX_PIXELS", "100000")
    data = encoded(NOISE[:9, :9], kind) if kind in LOSS else DEEP[kind.split()[1]](RAMP[::5, ::5] * 257)
    random, rejected_count = np.random.default_rng(0), 0
    for offset in range(min(len(data), 200)):
        try:
            frames_of(replace_bytes(data, offset, bytes([random.choice([0, 1, 2, 5, 255])])))
        except PictureError:
            rejected_count += 1
    assert rejected_count > 0


def test_still_gif_needs_all_rows_but_no_trailer():
    data = encoded(NOISE, "gif")
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    assert np.array_equal(frames_of(data[:-1]), [expected])
    with pytest.raises(PictureError, match="truncated"):
        frames_of(data[:-100])


@pytest.mark.parametrize(("loop", "suffix"), [({"loop": 0}, b""), ({}, b"!\xf9\4\0\0\0\0\0")])
def test_animated_gif_truncated_after_its_first_frame_is_rejected(loop, suffix):
    with pytest.raises(PictureError, match="trailer is missing"):
        frames_of(encoded(NOISE, "gif", **loop)[:-1] + suffix)


def test_later_gif_frame_without_a_usable_palette_fails_alone():
    header, descriptor, pixel = b"GIF89a\1\0\1\0\0\0\0", b",\0\0\0\0\1\0\1\0", b"\2\2\x44\1\0"
    # Pillow drops the local palette of a frame that follows a grayscale one.
    data = header + descriptor + b"\0" + pixel + descriptor + b"\x80\xff\0\0\0\xff\0" + pixel + b";"
    first, second = list_frames(io.BytesIO(data))
    assert read.read_frame(first, 3, None, None).pixels.tolist() == [[[0, 0, 0]]]
    with pytest.raises(PictureError, match="no palette"):
        read.read_frame(second, 3, None, None)
