"""Runs the stages over one picture, each in overlapping windows on all cores."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from cyclegan_export.errors import PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.pieces.layout import Span, windows
from cyclegan_export.pieces.moments import mean_and_variance, sums
from cyclegan_export.pieces.resident import Room, return_freed_memory
from cyclegan_export.pieces.stages import Array, Stage, StageFile, statistic_names
from cyclegan_export.pieces.store import Shelf

Runner = Callable[[dict[str, Array]], list[Array]]
"""One stage's graph, loaded. Several threads may call it at once."""


@dataclass(frozen=True)
class Pieces:
    file: StageFile
    load: Callable[[bytes], Runner]
    folder: Path
    """Where maps spill to."""
    stopped: threading.Event = field(default_factory=threading.Event)
    """Once set, a picture ends at its next window."""

    def translate(self, pixels: Pixels, room: Room) -> Pixels:
        """[H, W, C] to the same."""
        plan = self.file.stages
        statistics: dict[str, Array] = {}
        shelf = Shelf(plan, pixels, room.map_bytes, self.folder)
        with closing(shelf), ThreadPoolExecutor(room.lanes, "cgx_piece") as lanes:
            for index, stage in enumerate(plan.stages):
                shelf.hold(plan.held_in(index))
                known = {name: statistics[name] for name in stage.statistics}
                run = partial(self._run, self.load(self.file.graph(index)), stage, shelf, known)
                spans = windows(stage, shelf.height, shelf.width, room.window_bytes, room.lanes)
                goal, (mean, variance) = stage.gives[0], mean_and_variance(lanes.map(run, spans))
                moments = mean, mean - mean.astype(goal.dtype), variance
                for name, moment in zip(statistic_names(goal.name), moments, strict=True):
                    statistics[name] = moment.astype(goal.dtype).reshape(1, -1, 1, 1)
                del run  # Only one stage's weights are in memory at a time.
                return_freed_memory()
            return shelf[plan.result][: pixels.shape[0], : pixels.shape[1]]

    def _run(
        self, runner: Runner, stage: Stage, shelf: Shelf, known: dict[str, Array], spans: tuple[Span, Span]
    ) -> Array:
        """Store one window's results, and give their sums."""
        if self.stopped.is_set():
            raise PictureError("the job was stopped")
        rows, columns = spans
        inputs = {
            maps.name: np.ascontiguousarray(shelf[maps][rows.read(maps.step), columns.read(maps.step)])[None]
            for maps in stage.reads
        }
        exact = {
            maps: output[0, rows.exact(maps.step), columns.exact(maps.step)]
            for maps, output in zip(stage.gives, runner(inputs | known), strict=True)
        }
        for maps in (exact.keys() & shelf.keys()).difference(stage.reads):
            shelf[maps][rows.written(maps.step), columns.written(maps.step)] = exact[maps]
        return sums(exact[stage.gives[0]])
