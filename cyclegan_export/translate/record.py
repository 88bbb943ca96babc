"""Keeps a job's books: its summary, its manifest and its progress."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from cyclegan_export.progress import Progress
from cyclegan_export.translate.manifest import Manifest
from cyclegan_export.translate.outcomes import Failure, InUse, Outcome, Summary
from cyclegan_export.translate.sources import Sources

SECONDS_BETWEEN_UPDATES = 0.05


@dataclass
class Record:
    summary: Summary
    sources: Sources
    manifest: Manifest
    on_start: Callable[[Summary], None]
    progress: Progress
    _extra_frames: int = 0
    _next_update: float = 0

    def start(self, in_use: InUse | None) -> None:
        """Called once, before the first write; without a backend if there was nothing to run."""
        if in_use:
            self.summary.backend, self.summary.device, self.summary.precision = in_use
        self.on_start(self.summary)
        self.manifest.open()

    def add(self, outcome: Outcome) -> None:
        self.summary.add(outcome)
        if outcome.status == "failed":
            self.progress.warn(f"{outcome.source}: {Failure.of(outcome).reason}.")
        if outcome.frame == 1:
            self._extra_frames += outcome.frames - 1
        total = self.sources.total and self.sources.total + self._extra_frames
        if (now := time.monotonic()) >= self._next_update or self.summary.done == total:
            self._next_update = now + SECONDS_BETWEEN_UPDATES
            self.progress.update(self.summary.done, total and max(total, self.summary.done))
        self.manifest.add(outcome)
