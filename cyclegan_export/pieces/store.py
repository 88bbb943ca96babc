"""Where maps wait between stages: in memory while there is room, and then on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from cyclegan_export.images import Pixels
from cyclegan_export.pieces.layout import place_maps
from cyclegan_export.pieces.spill import Spill, spill_folder
from cyclegan_export.pieces.stages import Array, Map, Stages, Window


class Store(Protocol):
    """[H, W, C], which several threads may read and write at once."""

    def __getitem__(self, window: Window, /) -> Array: ...

    def __setitem__(self, window: Window, cells: Array, /) -> None: ...


class Shelf(dict[Map, Store]):
    """The maps of one picture, with at most `room` bytes of them in memory."""

    def __init__(self, plan: Stages, pixels: Pixels, room: int, folder: Path) -> None:
        super().__init__({plan.picture: _EdgeRepeated(pixels)})
        self.height, self.width = map(plan.padded, pixels.shape[:2])
        self._spilled, disk_bytes = place_maps(plan, self.height * self.width, room)
        self._folder = spill_folder(folder, disk_bytes) if self._spilled else folder

    def hold(self, wanted: set[Map]) -> None:
        """Have a place for just these. New pages are slow to come by, so a freed place is used again."""
        for old in self.keys() - wanted:
            heirs = [new for new in wanted.difference(self) if self._form(new) == self._form(old)]
            if heirs and not isinstance(self[old], _EdgeRepeated):
                self[heirs[0]] = self.pop(old)
            else:
                _close(self.pop(old))
        for maps in wanted.difference(self):
            shape, dtype, spilled = self._form(maps)
            self[maps] = Spill(shape, dtype, self._folder) if spilled else np.empty(shape, dtype)

    def close(self) -> None:
        self.hold(set())

    def _form(self, maps: Map) -> tuple[tuple[int, int, int], str, bool]:
        shape = self.height // maps.step, self.width // maps.step, maps.channels
        return shape, maps.dtype, maps in self._spilled


@dataclass(frozen=True)
class _EdgeRepeated:
    """The picture as the pixel contract pads it."""

    pixels: Pixels

    def __getitem__(self, window: Window) -> Array:
        rows, columns = (
            np.arange(side.start, side.stop).clip(max=length - 1)
            for side, length in zip(window, self.pixels.shape, strict=False)
        )
        around = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        cells: Array = around.take(rows - rows[0], axis=0).take(columns - columns[0], axis=1)
        return cells

    def __setitem__(self, window: Window, cells: Array) -> None:
        raise TypeError("The picture is only read.")


def _close(store: Store) -> None:
    if isinstance(store, Spill):
        store.close()
