"""From what a caller gives as a picture to a Frame, as if it had come from a file; and back."""

import io
import threading
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from cyclegan_export.errors import PictureError, UsageError
from cyclegan_export.images import Pixels
from cyclegan_export.images.depth import Deep
from cyclegan_export.images.errors import convert_decoder_errors
from cyclegan_export.images.fit import to_image
from cyclegan_export.images.frames import Frame, Stored, orientation_of
from cyclegan_export.images.read import list_frames

Given = Image.Image | Pixels | str | Path

# Pillow keeps only 8 bits of these formats' colours, and cgx reduces a large JPEG while it decodes.
READ_AS_A_FILE = ("JPEG", "MPO", "PNG", "PPM", "TIFF")

# Pillow reads a file when its pixels are first wanted, and two threads that do so at once garble them.
_first_read = threading.Lock()


def to_frame(given: Given) -> Frame:
    if isinstance(given, np.ndarray):
        return _from_array(given)
    if isinstance(given, Image.Image):
        return _from_image(given)
    if not isinstance(given, str | Path):
        raise UsageError(f"A picture is a PIL image, a NumPy array or a path, not a {type(given).__name__}.")
    first, *others = list_frames(io.BytesIO(Path(given).read_bytes()))
    if others:
        raise PictureError(f"it has {len(others) + 1} frames; give each as an image, or use translate_folder")
    return first


def like(given: Given, result: Pixels) -> Image.Image | Pixels:
    if not isinstance(given, np.ndarray):
        return to_image(result)
    if given.shape[2:] in ((2,), (4,)) and result.shape[2] in (1, 3):
        # An opaque picture has lost its alpha, and an array's shape must not depend on its content.
        return np.pad(result, [(0, 0), (0, 0), (0, 1)], constant_values=255)
    return result[:, :, 0] if given.ndim == 2 and result.shape[2] == 1 else result


def _from_array(array: Pixels) -> Frame:
    found = f"This array is {array.dtype} {list(array.shape)}"
    if not array.size:
        raise UsageError(f"{found}, which is empty.")
    if array.dtype != np.uint8:
        raise UsageError(f"{found}, and a picture is uint8. Scale it to 0-255, round it and convert it.")
    if array.ndim not in (2, 3) or array.shape[2:] > (4,):
        raise UsageError(
            f"{found}, and a picture is [H, W] or [H, W, C] with 1 to 4 channels. "
            "If the channels come first, move them last: np.moveaxis(array, -3, -1)."
        )
    # A copy, so that the result of a flat picture is not the caller's own array.
    return Frame(array.shape[0], array.shape[1], lambda _: Stored(np.atleast_3d(array).copy()))


def _from_image(image: Image.Image) -> Frame:
    if not (image.height and image.width):
        raise UsageError(f"This image is {image.width}x{image.height}, which is empty.")
    with _first_read:
        if isinstance(image, ImageFile) and image.tile:
            if image.fp is None or getattr(image.fp, "closed", False):
                raise UsageError("This image's file was closed before it was read. Call its load() first.")
            if image.format in READ_AS_A_FILE and not (image.tell() or image.decoderconfig):
                image.fp.seek(0)
                return list_frames(io.BytesIO(image.fp.read()))[0]
        with convert_decoder_errors():
            image.load()
        stored = Stored(image, orientation_of(image), image.info.get("icc_profile"))
    if image.mode.startswith(("I", "F")):
        stored.content = Deep(np.atleast_3d(np.asarray(image)), "L", (0, 1 if image.mode == "F" else 65535))
    return Frame(image.height, image.width, lambda _: stored)
