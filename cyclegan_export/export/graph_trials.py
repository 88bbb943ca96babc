"""Finding out what a float generator graph can take, by running it. Its declared shapes say too little."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cyclegan_export.errors import ModelError
from cyclegan_export.images import Pixels
from cyclegan_export.models.io_ranges import SIGNED_RANGE, Interval

Run = Callable[[NDArray[Any]], NDArray[Any]]
"""A loaded graph. It raises ModelError on an input that it cannot take."""
Maps = NDArray[np.float32]

MULTIPLES = tuple(2**power for power in range(10))
# Large enough that a network which fails here does so for the multiple, not for want of pixels.
ROOMY = 32
LEVEL = 1 / 127.5


@dataclass(frozen=True)
class Sizes:
    """The heights and widths that a graph keeps: every multiple of `multiple` from `least` up."""

    multiple: int
    least: int


@dataclass(frozen=True)
class Trials:
    run: Run
    channels: int
    dtype: DTypeLike
    input_range: Interval = SIGNED_RANGE
    output_range: Interval = SIGNED_RANGE

    def noise(self, height: int, width: int, batch: int = 1) -> Pixels:
        """Pictures of which the first is the same in any batch, and the others are darker."""
        pixels = np.random.default_rng(0).integers(0, 256, (batch, height, width, self.channels), np.uint8)
        pixels[1:] //= 4
        return pixels

    def output(self, height: int, width: int, batch: int = 1) -> Maps:
        """The output for noise, scaled from `output_range` to [-1, 1]."""
        output = self._run_pixels(self.noise(height, width, batch), self.input_range)
        return rescale(output, self.output_range, SIGNED_RANGE)

    def run_probes(self, height: int, width: int, batch: int, input_range: Interval) -> Maps:
        """The raw outputs for noise and for two smooth images, each of which spans `input_range`."""
        rows, columns = np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
        phases = np.arange(self.channels)
        probes = [self.noise(height, width)[0]]
        for angles in (np.pi * (rows + columns), 3 * np.pi * (rows - 2 * columns)):
            probes.append((127.5 + 127.5 * np.cos(angles[..., None] + phases)).round().astype(np.uint8))
        return np.stack([self._run_pixels(np.stack([probe] * batch), input_range)[0] for probe in probes])

    def _run_pixels(self, pixels: Pixels, input_range: Interval) -> Maps:
        inputs = rescale(as_maps(pixels), SIGNED_RANGE, input_range)
        return np.asarray(self.run(np.ascontiguousarray(inputs, self.dtype)), np.float32)

    def keeps(self, height: int, width: int, batch: int = 1) -> bool:
        """Whether pictures of this size come back as pictures of this size."""
        try:
            shape = self.output(height, width, batch).shape
        except ModelError:
            return False
        return shape[:1] + shape[2:] == (batch, height, width)

    def sizes(self) -> Sizes | None:
        for multiple in MULTIPLES:
            # Neighbouring multiples share no larger factor, so no larger one can be needed.
            short = max(multiple, ROOMY)
            if self.keeps(short + multiple, short) and self.keeps(short, short + multiple):
                least = short
                while least > multiple and self.keeps(least - multiple, least - multiple):
                    least -= multiple
                return Sizes(multiple, least)
        return None

    def takes_batches(self, height: int, width: int) -> bool:
        """Whether it takes several pictures at once and keeps them apart, unlike BatchNorm in training."""
        return self.keeps(height, width, 3) and agree(
            self.output(height, width, 3)[:1], self.output(height, width)
        )


def as_maps(pixels: Pixels) -> Maps:
    return pixels.transpose(0, 3, 1, 2).astype(np.float32) / np.float32(127.5) - 1


def compute_rescaling(source: Interval, target: Interval) -> tuple[float, float]:
    """Return the scale and the offset that map `source` onto `target`."""
    scale = (target[1] - target[0]) / (source[1] - source[0])
    return scale, target[0] - source[0] * scale


def rescale(values: Maps, source: Interval, target: Interval) -> Maps:
    scale, offset = compute_rescaling(source, target)
    return values * np.float32(scale) + np.float32(offset)


def agree(one: Maps, other: Maps) -> bool:
    return one.shape == other.shape and bool(np.abs(one - other).max() <= LEVEL)
