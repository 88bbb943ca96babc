"""Pictures of one colour, which have nothing to translate."""

import numpy as np

from cyclegan_export.images import Pixels


def is_flat(pixels: Pixels) -> bool:
    # Three pixels settle it for nearly every picture.
    first = pixels[0, 0].tobytes()
    if pixels[-1, -1].tobytes() != first or pixels[len(pixels) // 2, pixels.shape[1] // 2].tobytes() != first:
        return False
    return bool((pixels[0] == pixels[0, 0]).all() and np.array_equal(pixels.min(0), pixels.max(0)))
