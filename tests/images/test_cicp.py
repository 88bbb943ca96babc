import numpy as np
import pytest

from tests.images.test_read import RGB, encoded, frames_of, worst

# From linear light in each gamut to linear sRGB, as published in CSS Color 4 and ITU-R BT.2407.
MATRICES_BY_PRIMARIES_CODE = {
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
}


def read_with_codes(pixels, kind, primaries_code, transfer_code):
    data = encoded(pixels, kind)
    offset = data.index(b"colrnclx") + 8
    codes = primaries_code.to_bytes(2) + transfer_code.to_bytes(2)
    return frames_of(data[:offset] + codes + data[offset + 4 :])[0]


def encode_srgb(light):
    light = np.clip(light, 0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("kind", ["avif", "heic"])
@pytest.mark.parametrize("primaries_code", MATRICES_BY_PRIMARIES_CODE)
def test_wide_gamut_is_converted_to_srgb(kind, primaries_code):
    pixels = RGB // 3 + 100  # Within the sRGB gamut.
    signal = read_with_codes(pixels, kind, 1, 13) / 255
    light = ((signal + 0.055) / 1.055) ** 2.4 @ np.transpose(MATRICES_BY_PRIMARIES_CODE[primaries_code])
    assert worst(read_with_codes(pixels, kind, primaries_code, 13), encode_srgb(light).round()) <= 1


@pytest.mark.parametrize("kind", ["avif", "heic"])
@pytest.mark.parametrize(
    ("transfer_code", "level", "expected_light"),
    [
        (8, 46, 0.18),
        # ITU-R BT.2408 puts an 18% gray card at 26 nits, which is a signal of 38% in both PQ and HLG.
        (16, 97, 26 / 203),
        (18, 97, 26 / 203),
        (16, 255, 1),
        (18, 255, 1),
    ],
)
def test_transfer_function_is_applied(kind, transfer_code, level, expected_light):
    actual = read_with_codes(np.full((16, 16, 3), level, np.uint8), kind, 9, transfer_code)
    assert np.abs(actual - encode_srgb(expected_light)).max() <= 1.5
