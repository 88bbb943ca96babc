"""Measures that need only the pixels. Each gives None where the pictures cannot tell."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from cyclegan_export.images import Pixels
from cyclegan_export.images.fit import resize

THUMBNAIL_SIDE = 64
LEAST_FOR_DIVERSITY = 4
Map = NDArray[np.float64]


def thumbnail(picture: Pixels) -> Pixels:
    return resize(picture, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def cycle_error(picture: Pixels, reconstruction: Pixels) -> float:
    """The mean absolute difference in [-1, 1] units, as in the training losses."""
    return float(np.abs(picture.astype(np.int16) - reconstruction).mean() / 127.5)


def blank_error(pictures: Sequence[Pixels]) -> float:
    """The cycle error of a model that answers every picture with the one best flat colour."""
    small = np.stack([thumbnail(picture) for picture in pictures])
    return cycle_error(small, np.median(small, axis=(0, 1, 2)).astype(np.uint8))


def diversity(
    translations: Sequence[Pixels],
    sources: Sequence[Pixels],
    targets: Sequence[Pixels],
    min_count: int = LEAST_FOR_DIVERSITY,
) -> float | None:
    """How far a translation is from the one most like it: 0 for copies, about 1 for as far as real pictures.

    Nearest neighbours also show a collapse onto a handful of pictures, which the mean over all pairs hides.
    The yardstick is the less varied domain, since alike inputs excuse alike outputs.
    """
    count = min(len(translations), len(targets))
    if count < min_count:
        return None
    real = min(_neighbour_distance(sources[:count]), _neighbour_distance(targets[:count]))
    return _neighbour_distance(translations[:count]) / real if real else None


def brightness_agreement(picture: Pixels, translation: Pixels) -> float | None:
    """1 where light stays light and dark stays dark, -1 for a negative."""
    return _correlation(_brightness(thumbnail(picture)), _brightness(thumbnail(translation)))


def brightness_skew(picture: Pixels) -> float | None:
    """Well above 0 for light marks on a dark ground, well below for dark marks on a light one."""
    brightness = _brightness(thumbnail(picture))
    if not np.ptp(brightness):
        return None
    return float(np.mean(((brightness - brightness.mean()) / brightness.std()) ** 3))


def edge_agreement(picture: Pixels, translation: Pixels) -> float | None:
    """1 where the edges stay in place, whatever their colours, and about 0 where they are unrelated."""
    return _correlation(_edge_strength(picture), _edge_strength(translation))


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else None


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _neighbour_distance(pictures: Sequence[Pixels]) -> float:
    rows = np.stack([thumbnail(picture).ravel() for picture in pictures]).astype(np.float64)
    squares = (rows**2).sum(axis=1)
    distances = squares[:, None] + squares - 2 * rows @ rows.T
    np.fill_diagonal(distances, np.inf)
    return float(np.median(np.sqrt(distances.min(axis=1) / rows.shape[1])))


def _brightness(picture: Pixels) -> Map:
    brightness: Map = picture.mean(axis=2)
    return brightness


def _edge_strength(picture: Pixels) -> Map:
    """Sobel's gradient, in whichever channel has the strongest, so that a change of hue is an edge too."""
    padded = np.pad(picture.astype(np.float32), ((1, 1), (1, 1), (0, 0)), mode="edge")
    down, across = padded[2:] - padded[:-2], padded[:, 2:] - padded[:, :-2]
    down, across = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:], across[:-2] + 2 * across[1:-1] + across[2:]
    strength: Map = np.hypot(down, across).max(axis=2).astype(np.float64)
    return strength


def _correlation(before: Map, after: Map) -> float | None:
    """None if there was nothing to keep, 0 if nothing is left."""
    if not np.ptp(before):
        return None
    return float(np.corrcoef(before.ravel(), after.ravel())[0, 1]) if np.ptp(after) else 0.0
