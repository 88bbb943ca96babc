"""What is done to one file before and after the network."""

import hashlib
import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from cyclegan_export.budget import Budget
from cyclegan_export.errors import PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.images.fit import fitted_size
from cyclegan_export.images.flat import is_flat
from cyclegan_export.images.frames import Frame
from cyclegan_export.images.read import Picture, explained, list_frames
from cyclegan_export.images.write import WRITABLE, is_complete, write_picture, writing_bytes
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.destination import stop_if_disk_is_full
from cyclegan_export.translate.footprint import WAITING_BYTES_A_PIXEL, Footprint
from cyclegan_export.translate.outcomes import Outcome
from cyclegan_export.translate.pipeline import Work
from cyclegan_export.translate.sources import Source
from cyclegan_export.translate.stamps import Stamp, read_stamp

RESIZING_BYTES_A_PIXEL = 11
"""At the larger size: Pillow's result, its first pass and our array."""


class Steps:
    """`read` runs in the pipeline's readers, and hands each picture its own step for the writers.

    `admit` raises for a height, a width and codecs' bytes that cannot fit in memory beside the model.
    """

    def __init__(
        self, conversion: Conversion, footprint: Footprint, admit: Callable[[int, int, int], None]
    ) -> None:
        self._conversion, self._footprint, self._admit = conversion, footprint, admit
        self.options, self.scale = conversion.options, conversion.scale
        self.settings = self.options.settings_for(conversion.model)
        self.most_frames = 1
        self.own_period: tuple[float, float] | None = None
        """An output from between these times is that of a worker of this job, which died before it told."""

    def read(self, source: Source, budget: Budget) -> Iterator[Work[Outcome] | Outcome]:
        """For each frame of a file, the work to do or the reason why there is none."""
        path = source.path
        if source.error:
            yield Outcome(path).failed(f"the folder cannot be listed ({source.error})")
            return
        try:
            with explained(), _opened(path, self._footprint.largest_file_read_at_once) as (file, fingerprint):
                stamp = Stamp(self.settings, fingerprint[:32])
                frames = list_frames(file, scale=self.scale, max_pixels=self.options.max_pixels)
                self.most_frames = max(self.most_frames, len(frames))
                for number, frame in enumerate(frames, 1):
                    name = source.output.frame(number) if len(frames) > 1 else source.output.single()
                    outcome = Outcome(path, frame=number, frames=len(frames))
                    try:
                        yield self._read_frame(frame, source.output_folder / name, stamp, outcome, budget)
                    except PictureError as error:
                        yield outcome.failed(error)
        except PictureError as error:
            yield Outcome(path).failed(error)

    def _read_frame(
        self, frame: Frame, output: Path, stamp: Stamp, outcome: Outcome, budget: Budget
    ) -> Work[Outcome] | Outcome:
        outcome.output = output
        taken = os.path.lexists(output)
        if taken and (done := self._already_done(output, stamp, outcome.source)):
            if not (self.own_period and self.own_period[0] <= output.stat().st_mtime <= self.own_period[1]):
                outcome.status, outcome.source_size = "skipped", done.source_size
                outcome.output_size = self._conversion.output_size(done.source_size)
                return outcome
            taken = False  # It is done again, for what the summary says of it.
        size = frame.height, frame.width
        height, width = fitted_size(*size, self.scale)
        pixels = height * width
        reading = frame.reading_bytes + RESIZING_BYTES_A_PIXEL * pixels * (pixels != math.prod(size))
        writing = self._writing_bytes(size, output, alpha=frame.may_have_alpha)
        # A picture may keep its alpha at the source's size, which is a quarter of that picture's bytes.
        waiting = pixels + self.options.restore_size * math.prod(size) // 4
        cost = self._footprint.cost(waiting, max(reading, writing))
        codec_bytes = max(reading, WAITING_BYTES_A_PIXEL * pixels + writing)
        self._admit(height, width, codec_bytes)
        budget.take(cost)
        try:
            self._footprint.require_room(codec_bytes)
            with self._footprint.codecs.lend(reading), explained():
                picture = self._conversion.decode(frame)
        except PictureError:
            budget.give_back(cost)
            raise
        flat = is_flat(picture.pixels)
        outcome.status, outcome.source_size = "flat" if flat else "translated", picture.source_size
        outcome.reduced = picture.pixels.shape[0] * picture.pixels.shape[1] < frame.height * frame.width
        outcome.clipped, outcome.replaced = picture.clipped, taken
        return Work(picture.pixels, flat, cost, partial(self._finish, picture, output, stamp, outcome))

    def _already_done(self, output: Path, stamp: Stamp, source: Path) -> Stamp | None:
        """The stamp of an output that can stay. Raises for one that may be neither kept nor replaced."""
        if (found := read_stamp(output)) == stamp:  # Never the source itself, which cannot hold its own hash.
            return found if is_complete(output) else None
        if output.exists() and output.samefile(source):
            raise PictureError("its output would replace it; choose another DST")
        # A power failure can leave an output empty, and replacing an empty file loses nothing.
        is_empty = found is None and output.is_file() and output.stat().st_size == 0
        if not (self.options.overwrite or is_empty):
            if found is None:
                raise PictureError(
                    f"{output} is there already and cgx did not write it; move it or add --overwrite"
                )
            found.require(self.settings, output)
        return None

    def _writing_bytes(self, source_size: tuple[int, int], output: Path, *, alpha: bool) -> int:
        pixels = math.prod(self._conversion.output_size(source_size))
        copies = RESIZING_BYTES_A_PIXEL * self.options.restore_size + 4 * alpha
        return copies * pixels + writing_bytes(output.suffix[1:], pixels, alpha=alpha)

    def _finish(
        self,
        picture: Picture,
        output: Path,
        stamp: Stamp,
        outcome: Outcome,
        result: Pixels | PictureError,
    ) -> Outcome:
        if isinstance(result, PictureError):
            return outcome.failed(result)
        outcome.output_size = self._conversion.output_size(picture.source_size)
        outcome.flattened = picture.alpha is not None and WRITABLE[output.suffix[1:].lower()] == "JPEG"
        try:
            writing = self._writing_bytes(picture.source_size, output, alpha=picture.alpha is not None)
            self._footprint.require_room(writing)  # Again, since the network may have been opened meanwhile.
            with self._footprint.codecs.lend(writing):
                result = self._conversion.finished(picture, result)
                write_picture(output, result, replace(stamp, source_size=picture.source_size).to_text())
        except PictureError as error:
            return outcome.failed(error)
        except OSError as error:
            stop_if_disk_is_full(error, output)
            return outcome.failed(f"{output} cannot be written ({error.strerror})")
        return outcome


@contextmanager
def _opened(path: Path, largest_read_at_once: int) -> Iterator[tuple[BinaryIO, str]]:
    """A file and its hash. The hash comes first, so the next run redoes a file that changes meanwhile."""
    if path.stat().st_size > largest_read_at_once:
        with path.open("rb") as file:
            fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            yield file, fingerprint
        return
    # Every call to the system hands the GIL over, so a small file is read in one.
    with path.open("rb", buffering=0) as raw:
        data = raw.readall()
    yield io.BytesIO(data), hashlib.sha256(data).hexdigest()
