"""The mean and variance of each channel over a whole map, summed window by window in float64."""

from collections.abc import Iterable

import numpy as np

from cyclegan_export.pieces.stages import Array


def sums(cells: Array) -> Array:
    """For each channel of [H, W, C]: the count, the sum and the sum of squares. Overwrites `cells`."""
    height, width, channels = cells.shape
    # Only the steps down each column are taken in float32, which is much faster. They are taken from the
    # column's first cell, so a large mean cannot drown a faint picture, and a blank margin is exact.
    top, steps = cells[0].astype(np.float64), cells.astype(np.float32, copy=False)
    steps -= top.astype(np.float32)
    total = steps.sum(axis=0).astype(np.float64)
    squares = np.einsum("hwc,hwc->wc", steps, steps) + top * (2 * total + height * top)
    return np.stack([np.full(channels, height * width), (total + height * top).sum(0), squares.sum(0)])


def mean_and_variance(windows: Iterable[Array]) -> tuple[Array, Array]:
    count, total, squares = sum(windows, np.zeros((3, 1)))
    mean = total / count
    return mean, np.maximum(squares / count - mean**2, 0)
