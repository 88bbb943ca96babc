"""A backend that stays under the memory cap: pictures run whole while they fit, and otherwise in pieces."""

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from cyclegan_export.backends import Backend
from cyclegan_export.budget import Budget
from cyclegan_export.errors import CgxError, DeviceMemoryError, PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.machine import cores
from cyclegan_export.pieces.resident import return_freed_memory, size_text
from cyclegan_export.prepare.allowance import Allowance
from cyclegan_export.prepare.plan import GPU_LANES, LONGEST_SIDE_IN_ONE_SUM, Plan
from cyclegan_export.prepare.target import Target
from cyclegan_export.progress import Progress

if TYPE_CHECKING:
    from cyclegan_export.pieces.sweep import Pieces


class Bounded:
    """Opens either form when it is first needed. A picture in pieces has the machine to itself."""

    def __init__(
        self,
        open_whole: Callable[[bool], Backend],
        open_pieces: Callable[[], "Pieces"],
        allowance: Allowance,
        target: Target,
        plan: Plan,
        progress: Progress,
    ) -> None:
        """The argument of `open_whole` is whether a side exceeds `LONGEST_SIDE_IN_ONE_SUM`."""
        self._open_whole, self._open_pieces = open_whole, open_pieces
        self._allowance, self._target, self._progress = allowance, target, progress
        self._on_cpu = target.device == "cpu"
        self._sums_drift = self._on_cpu and target.backend != "torch"  # PyTorch and GPUs add up in trees.
        # A GPU's allocator says when a picture is too large.
        at_once = allowance.whole_pixels(target.backend, plan.tuning) if self._on_cpu else sys.maxsize
        self._budget = Budget(at_once)
        # A lane may keep the memory of its largest picture, so a strict cap allows each only its share.
        self._most_pixels = at_once // plan.lanes if allowance.named else at_once
        self._whole: Backend | None = None
        self._pieces: Pieces | str | None = None
        """Or why there are none."""
        self._announced = False
        self._opening = threading.Lock()
        self._stopped = threading.Event()

    def prepare(self, pixels: int) -> None:
        """Open what pictures of this size will need."""
        if pixels <= self._most_pixels:
            self.whole()
        else:
            self._open_pieces_once()

    def whole(self) -> Backend:
        with self._opening:
            self._whole = self._whole or self._open_whole(False)
            return self._whole

    def __call__(self, pixels: Pixels) -> Pixels:
        count, height, width, _ = pixels.shape
        too_long = self._sums_drift and max(height, width) > LONGEST_SIDE_IN_ONE_SUM
        if count * height * width <= self._most_pixels and not too_long:
            try:
                with self._budget.lend(count * height * width):
                    return self.whole()(pixels)
            except DeviceMemoryError:
                if count > 1:
                    raise
                self._most_pixels = min(self._most_pixels, height * width - 1)
        elif count > 1:
            raise DeviceMemoryError("The batch does not fit under the memory cap.")
        with self._budget.lend(self._budget.limit + 1):
            self._close_whole()
            return self._alone(pixels, too_long)

    def release(self) -> None:
        with self._budget.lend(self._budget.limit + 1):
            self._close_whole()

    def stop(self) -> None:
        self._stopped.set()

    def _close_whole(self) -> None:
        self._whole = None
        return_freed_memory()

    def _open_pieces_once(self) -> "Pieces | str":
        if self._pieces is None:
            try:
                self._pieces = replace(self._open_pieces(), stopped=self._stopped)
            except CgxError as error:
                self._pieces = str(error).rstrip(".")
        return self._pieces

    def _alone(self, pixels: Pixels, has_long_side: bool) -> Pixels:
        _, height, width, _ = pixels.shape
        allowance, area = self._allowance, height * width
        pieces = self._open_pieces_once()
        if not isinstance(pieces, str):
            allowance.require_for_picture(height, width)
            if not self._announced:
                self._announced = True
                self._progress.note("Pictures that do not fit in memory are translated in exact pieces.")
            room = allowance.room(area, cores() if self._on_cpu else GPU_LANES)
            return pieces.translate(pixels[0], room)[None]
        if area <= self._budget.limit and self._on_cpu:
            try:
                return self._open_whole(has_long_side)(pixels)
            finally:
                self._close_whole()
        least = allowance.least_cap_whole(area, self._target.backend)
        more = f", or a --max-memory of {size_text(least)}" * self._on_cpu
        raise PictureError(
            f"at {width}x{height} it does not fit in memory. {pieces}. Or use a smaller --size{more}"
        )
