"""The matrices of Winograd convolution (Lavin and Gray, 2016), along one axis and in float64."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.floating]

POINTS = {
    2: (0,),
    3: (0, 1),
    5: (0, 1, -1, 1 / 2),
    6: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)),
    10: (0, 0.42, -0.42, 0.81, -0.81, 1.24, -1.24, 2.38, -2.38),
}
"""For each number of products, interpolation points that keep rounding small.

Those for 6 also suit bf16, which holds the root of 2 to a part in 9,000, and its even powers exactly."""


@dataclass(frozen=True)
class Transforms:
    """A row of outputs is `output @ ((kernel @ taps) * (input @ window))`: one product for each point."""

    input: Matrix
    kernel: Matrix
    output: Matrix
    at_once: bool = False
    """Whether both axes take one Kronecker product. fp32 prefers two; in bf16 each copies and rounds."""


def toom_cook(tile: int, taps: int, *, at_once: bool = False) -> Transforms:
    """Transforms that give `tile` outputs by way of the values of polynomials at some points and infinity."""
    window = tile + taps - 1

    def evaluate(terms: int) -> Matrix:
        finite = np.vander(np.array(POINTS[window], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    interpolate = np.linalg.inv(evaluate(window)).T
    # The kernel takes the awkward denominators, since it is transformed once and before any rounding.
    # The rows for 0 and infinity stay as they are: a doubling relies on their outermost ones.
    scale = np.vstack([[1], interpolate[1:-1, -2:-1], [1]])
    return Transforms(interpolate / scale, evaluate(taps) * scale, evaluate(tile).T, at_once)
