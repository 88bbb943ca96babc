"""The limits on an image's size, which are checked before it is decoded."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from cyclegan_export.errors import PictureError, UsageError
from cyclegan_export.images.fit import fitted_size
from cyclegan_export.images.scale import Scale

MAX_PIXELS = 250_000_000
MAX_UPSCALED_ASPECT_RATIO = 100
MAX_ELONGATED_UPSCALE_FACTOR = 4
"""For an image that exceeds `MAX_UPSCALED_ASPECT_RATIO`."""

_pillow_limit_lock = threading.Lock()
_pillow_limits: list[int] = []
"""The application's own limit, then one entry for each active `raise_pillow_limit`."""


def default_max_pixels() -> int:
    text = os.environ.get("CGX_MAX_PIXELS") or str(MAX_PIXELS)
    if not text.isdecimal():
        raise UsageError(f"CGX_MAX_PIXELS is {text!r}. Set it to a whole number, such as 500000000.")
    return int(text)


def check_pixel_count(height: int, width: int, scale: Scale | None, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise _make_limit_error(f"it is {width}x{height},", max_pixels)
    if scale is None:
        return
    scaled_height, scaled_width = fitted_size(height, width, scale)
    if scaled_height * scaled_width > max_pixels:
        raise _make_limit_error(f"it would be scaled to {scaled_width}x{scaled_height},", max_pixels)
    check_upscaling(height, width, scale)


def check_upscaling(height: int, width: int, scale: Scale) -> None:
    scaled_height, scaled_width = fitted_size(height, width, scale)
    pixel_count = scaled_height * scaled_width
    if (
        pixel_count > MAX_UPSCALED_ASPECT_RATIO * scale.pixels**2
        and pixel_count > MAX_ELONGATED_UPSCALE_FACTOR**2 * height * width
    ):
        raise PictureError(
            f"it would be upscaled from {width}x{height} to {scaled_width}x{scaled_height}, but an image "
            f"with an aspect ratio above {MAX_UPSCALED_ASPECT_RATIO}:1 is upscaled at most "
            f"{MAX_ELONGATED_UPSCALE_FACTOR} times; use --size native"
        )


@contextmanager
def raise_pillow_limit(max_pixels: int) -> Iterator[None]:
    """Let Pillow accept `max_pixels` pixels. Its only limit is process-wide, so it is restored afterwards."""
    limit = 2 * max_pixels  # The AVIF decoder accepts half of the limit.
    with _pillow_limit_lock:
        if is_limited := (current_limit := Image.MAX_IMAGE_PIXELS) is not None:
            _pillow_limits.extend([limit] if _pillow_limits else [current_limit, limit])
            Image.MAX_IMAGE_PIXELS = max(_pillow_limits)
    try:
        yield
    except PictureError as error:
        if isinstance(error.__cause__, Image.DecompressionBombError):
            raise _make_limit_error("it is", max_pixels) from error
        raise
    finally:
        if is_limited:
            with _pillow_limit_lock:
                del _pillow_limits[_pillow_limits.index(limit, 1)]
                Image.MAX_IMAGE_PIXELS = max(_pillow_limits)
                if len(_pillow_limits) == 1:
                    _pillow_limits.clear()


def _make_limit_error(subject: str, max_pixels: int) -> PictureError:
    return PictureError(
        f"{subject} above the limit of {max_pixels:,} pixels; "
        "raise that with CGX_MAX_PIXELS or translate's --max-pixels"
    )
