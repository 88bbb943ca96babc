"""Where the windows lie, and which maps go to disk."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cyclegan_export.pieces.stages import Map, Stage, Stages

CELLS_IN_A_TILE = 8
"""Windows of whole Winograd tiles waste none of their products."""
ASPECT = 2
"""A square has the least halo, but each row of a map on disk costs a call to the system."""


class Span(NamedTuple):
    """One side of a window, in the picture's pixels: all of it, and the part in which results are exact."""

    start: int
    stop: int
    first: int
    last: int

    def read(self, step: int) -> slice:
        return slice(self.start // step, self.stop // step)

    def written(self, step: int) -> slice:
        return slice(self.first // step, self.last // step)

    def exact(self, step: int) -> slice:
        """`written`, counted from the window's own edge."""
        return slice((self.first - self.start) // step, (self.last - self.start) // step)


def windows(stage: Stage, height: int, width: int, size: int, lanes: int) -> Iterator[tuple[Span, Span]]:
    """Windows whose largest map takes about `size` bytes, or less if a lane would be left without one."""
    area, tile = min(size / stage.bytes_a_pixel, height * width / lanes), CELLS_IN_A_TILE * stage.unit

    def in_tiles(side: float) -> int:
        return max(int(side / tile), math.ceil(4 * stage.halo / tile), 1) * tile

    down = in_tiles(math.sqrt(area / ASPECT))
    across = in_tiles(area / min(down, height))
    return itertools.product(_spans(height, down, stage.halo), _spans(width, across, stage.halo))


def _spans(length: int, side: int, halo: int) -> Iterator[Span]:
    first = 0
    while first < length:
        # The last window is wide enough that what is mirrored at the picture's edge is itself exact.
        start = max(min(first - halo, length - 4 * halo), 0)
        stop = min(start + side, length)
        last = length if stop == length else stop - halo
        yield Span(start, stop, first, last)
        first = last


def place_maps(plan: Stages, pixels: int, room: int) -> tuple[set[Map], int]:
    """The maps that do not fit in `room` bytes as they come, and the most that those take at once."""
    placed, spilled, disk_bytes = {plan.picture, plan.result}, set[Map](), 0

    def size(some: set[Map]) -> int:
        return sum(round(maps.bytes_a_pixel * pixels) for maps in some - {plan.picture, plan.result})

    for index, stage in enumerate(plan.stages):
        held = plan.held_in(index)
        for maps in (maps for maps in stage.gives if maps in held and maps not in placed):
            placed.add(maps)
            if size((held & placed) - spilled) > room:
                spilled.add(maps)
        disk_bytes = max(disk_bytes, size(held & spilled))
    return spilled, disk_bytes
