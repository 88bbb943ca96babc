import io

import numpy as np
import pytest
from PIL import Image

from cyclegan_export.errors import PictureError
from cyclegan_export.images.pixel_limit import check_pixel_count, raise_pillow_limit
from cyclegan_export.images.read import list_frames, read_picture
from cyclegan_export.images.scale import Scale
from cyclegan_export.images.write import is_complete, read_comment, write_picture
from tests.images.test_read import LOSS, RGB, encoded, frames_of, worst

pytestmark = pytest.mark.filterwarnings("error")


def encode_jpeg_header(width, height):
    data = encoded(RGB, "jpeg")
    offset = data.index(b"\xff\xc0") + 5
    return io.BytesIO(data[:offset] + height.to_bytes(2) + width.to_bytes(2) + data[offset + 4 :])


@pytest.mark.parametrize("size", [(12000, 9000), (16320, 12240), (20000, 12500)])
def test_jpeg_up_to_250_megapixels_is_accepted(size):
    [frame] = list_frames(encode_jpeg_header(*size))
    assert (frame.width, frame.height) == size


@pytest.mark.parametrize("size", [(20000, 12501), (65000, 65000)])
def test_larger_jpeg_is_rejected_with_the_limit(size):
    with pytest.raises(PictureError, match="above the limit of 250,000,000 pixels"):
        list_frames(encode_jpeg_header(*size))


@pytest.mark.parametrize("kind", LOSS)
def test_pillow_limit_neither_applies_nor_changes(monkeypatch, kind):
    data = encoded(RGB, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert worst(frames_of(data)[0], RGB) <= LOSS[kind]
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff"])
def test_output_above_pillow_limit_is_recognized(tmp_path, monkeypatch, suffix):
    write_picture(path := tmp_path / f"a.{suffix}", np.zeros((40, 40, 3), np.uint8), "metadata")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert (read_comment(path), is_complete(path)) == ("metadata", True)


@pytest.mark.parametrize("original_limit", [100, None])
def test_pillow_limit_is_restored_after_overlapping_calls(monkeypatch, original_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", original_limit)
    first, second = raise_pillow_limit(5000), raise_pillow_limit(1000)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    limit_during_second = Image.MAX_IMAGE_PIXELS
    second.__exit__(None, None, None)
    assert (limit_during_second, Image.MAX_IMAGE_PIXELS) == (original_limit and 2000, original_limit)


def test_upscaling_limit_applies_after_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (1200, 1)).save(tmp_path / "a.png", exif=exif)
    with pytest.raises(PictureError, match="from 1x1200 to 128x153600"):
        read_picture(tmp_path / "a.png", scale=Scale(128, "width"))


@pytest.mark.parametrize(
    ("width", "height", "scale", "expected_error"),
    [
        (1200, 1, Scale(128), "from 1200x1 to 153600x128"),
        (1, 1200, Scale(128, "width"), "from 1x1200 to 128x153600"),
        (101, 1, Scale(128), "above 100:1"),
        (100, 1, Scale(128), None),
        (1, 1, Scale(1024), None),
        (1200, 1, Scale(128, "width"), None),
        (2000, 32, Scale(256), None),
        (20000, 64, Scale(256), None),
        (200_000, 300, Scale(256), None),
    ],
)
def test_upscaling_of_elongated_images_is_limited(width, height, scale, expected_error):
    if expected_error:
        with pytest.raises(PictureError, match=expected_error):
            check_pixel_count(height, width, scale, 250_000_000)
    else:
        check_pixel_count(height, width, scale, 250_000_000)
