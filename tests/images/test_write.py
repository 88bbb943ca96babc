import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from cyclegan_export.errors import PictureError
from cyclegan_export.images import fit, write
from cyclegan_export.images.flat import is_flat
from cyclegan_export.images.write import encode, read_comment, write_picture


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_lossless_formats_keep_any_pixels(suffix):
    random = np.random.default_rng(0)
    for _ in range(40):
        height, width, channels = *random.integers(1, 40, 2), random.integers(1, 5)
        pixels = random.integers(0, 256, (height, 2 * width, channels), np.uint8)[::-1, ::2]
        data = encode(pixels, suffix)
        Image.open(io.BytesIO(data)).verify()
        assert np.array_equal(np.atleast_3d(Image.open(io.BytesIO(data))), pixels)


@pytest.mark.parametrize("suffix", ["png", "jpg", "JPEG", "webp", "tiff"])
@pytest.mark.parametrize("comment", ["", 'a <b> & "c"'])
def test_the_comment_comes_back(tmp_path, suffix, comment):
    path = tmp_path / "new" / f"a.{suffix}"
    write_picture(path, np.full((5, 7, 3), 90, np.uint8), comment)
    assert read_comment(path) == comment
    assert np.abs(np.asarray(Image.open(path), int) - 90).max() <= 1
    assert list(path.parent.iterdir()) == [path]


def test_a_side_too_long_for_the_format_is_named():
    with pytest.raises(PictureError, match="16,383"):
        encode(np.zeros((1, 20000, 3), np.uint8), "webp")


def test_one_odd_sample_anywhere_is_not_flat():
    flat = np.full((4, 5, 3), (1, 2, 3), np.uint8)
    assert is_flat(flat)
    for index in np.ndindex(flat.shape):
        pixels = flat.copy()
        pixels[index] += 1
        assert not is_flat(pixels)


@pytest.mark.parametrize("seed", range(8))
def test_strips_leave_no_trace(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    for module in (fit, write):
        monkeypatch.setattr(module, "STRIP_PIXELS", int(random.integers(1, 200)))
    pixels = random.integers(0, 256, (*random.integers(15, 40, 2), seed % 4 + 1), np.uint8)
    write_picture(tmp_path / "a.png", pixels, "stamp")
    with Image.open(tmp_path / "a.png") as image:
        assert image.tobytes() == pixels.tobytes()
        assert np.array_equal(fit.to_array(image), pixels)
    assert read_comment(tmp_path / "a.png") == "stamp"


def test_a_large_png_is_written_without_a_copy_of_it(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 1000, 3), np.uint8).repeat(16, axis=0)
    tracemalloc.start()
    write_picture(tmp_path / "a.png", pixels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pixels.nbytes / 3


@pytest.mark.parametrize("comment", ["stamp", "long " * 40_000], ids=["short", "long"])
@pytest.mark.parametrize("before", [[], ["Title"]])
def test_a_pngs_comment_is_found_wherever_it_lies(tmp_path, comment, before):
    texts = PngImagePlugin.PngInfo()
    for key in [*before, "Comment"]:
        texts.add_text(key, comment if key == "Comment" else "other")
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png", pnginfo=texts)
    assert read_comment(tmp_path / "a.png") == comment
