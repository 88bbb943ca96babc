"""Where `auto` chose fp16, sends the images that fp16 cannot hold to its tolerance to fp32."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cyclegan_export.backends import Backend
from cyclegan_export.images import Pixels

MIN_DETAIL_FOR_FP16 = 1.25
"""In levels of 255. A quantized linear gradient scores up to 1, and a photo at 256x256 about 10."""
SAMPLED_ROW_COUNT = 8


def measure_detail(images: Pixels) -> NDArray[np.floating]:
    """Each image's mean absolute second difference along both axes, on evenly spaced rows.

    The norms amplify an image's detail to unit variance, and fp16's rounding errors with it. Contrast does
    not predict the error: a gradient from black to white has full contrast and no detail.
    """
    count, height, width, channels = images.shape
    if min(height, width) < 3:
        return np.zeros(count)
    indices = np.linspace(1, height - 2, SAMPLED_ROW_COUNT).astype(int)
    # Whole rows, since NumPy is slow on an innermost axis of 3 channels.
    above, rows, below = (
        images[:, indices + offset].reshape(count, len(indices), -1).astype(np.int16) for offset in (-1, 0, 1)
    )
    left, center, right = rows[..., : -2 * channels], rows[..., channels:-channels], rows[..., 2 * channels :]
    vertical, horizontal = np.abs(above + below - 2 * rows), np.abs(left + right - 2 * center)
    detail: NDArray[np.floating] = (vertical.mean((1, 2)) + horizontal.mean((1, 2))) / 2
    return detail


class AutoPrecisionBackend:
    """Calls `open_fp32` once, for the first image that needs it."""

    def __init__(self, fp16: Backend, open_fp32: Callable[[], Backend]) -> None:
        self._fp16, self._open_fp32 = fp16, open_fp32
        self._fp32: Backend | None = None
        self._lock = threading.Lock()

    def __call__(self, pixels: Pixels) -> Pixels:
        needs_fp32 = measure_detail(pixels) < MIN_DETAIL_FOR_FP16
        if not needs_fp32.any():
            return self._fp16(pixels)
        with self._lock:
            fp32 = self._fp32 = self._fp32 or self._open_fp32()
        if needs_fp32.all():
            return fp32(pixels)
        results = self._fp16(pixels).copy()  # The whole batch, whose shape the GPU has already planned for.
        results[needs_fp32] = fp32(pixels[needs_fp32])
        return results
