"""One process's part in a job: the model on each of its devices, and the pipeline that feeds them."""

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property

from cyclegan_export.machine import cores
from cyclegan_export.prepare.allowance import Allowance, allowance_for
from cyclegan_export.prepare.memory import default_cap
from cyclegan_export.prepare.plan import Job
from cyclegan_export.prepare.target import choose_target, split_devices
from cyclegan_export.prepare.translator import Translator, open_translator
from cyclegan_export.progress import Progress
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.destination import DiskError
from cyclegan_export.translate.footprint import Footprint
from cyclegan_export.translate.outcomes import InUse, Outcome
from cyclegan_export.translate.pipeline import Pipeline
from cyclegan_export.translate.sources import Source
from cyclegan_export.translate.steps import Steps

SAMPLED_PICTURES = 16
SECONDS_TO_SAMPLE = 0.05


class Worker:
    """Opens the model for the first picture that needs it, and keeps it from one `run` to the next.

    `files_left` estimates how many files will come its way.
    """

    def __init__(self, conversion: Conversion, files_left: Callable[[], int], progress: Progress) -> None:
        self.model, self.options = conversion.model, conversion.options
        self.files_left, self.progress = files_left, progress
        self.cores = cores()
        self.footprint = Footprint(self.options.max_memory or default_cap(), self.cores, self._release)
        self.steps = Steps(conversion, self.footprint, self._admit)
        self.translators: list[Translator] = []
        self._sample: list[int] = []
        self._sampled = threading.Event()

    def run(
        self, sources: Iterable[Source], on_ready: Callable[[InUse], None], record: Callable[[Outcome], None]
    ) -> None:
        """Record what becomes of each source. If there is work, `on_ready` is called before any write."""
        pipeline = Pipeline[Source, Outcome](
            sources,
            self.steps.read,
            lambda first: self.open_translators(first.shape[0] * first.shape[1], on_ready),
            self.cores,
            self.footprint.pixels_in_flight,
        )
        try:
            with pipeline:
                for outcome in pipeline:
                    record(outcome)
        finally:
            for outcome in pipeline.late_results():
                with suppress(DiskError):  # The job has ended already, and says why.
                    record(outcome)

    def open_translators(self, first_pixel_count: int, on_ready: Callable[[InUse], None]) -> list[Translator]:
        self.translators = self.translators or self._open(first_pixel_count)
        on_ready(InUse.together((each.backend, each.device, each.precision) for each in self.translators))
        return self.translators

    def _open(self, first_pixels: int) -> list[Translator]:
        devices = split_devices(self.options.device)
        pictures = math.ceil(max(self.files_left(), self.steps.most_frames) / len(devices))
        pixels = self._usual_pixels() if pictures > SAMPLED_PICTURES and self._sample else first_pixels
        return [
            open_translator(
                self.model,
                backend=self.options.backend,
                device=device,
                precision=self.options.precision,
                job=Job(pictures, pixels),
                max_memory=self.options.max_memory,
                progress=self.progress,
            )
            for device in devices
        ]

    def _usual_pixels(self) -> int:
        """The first picture to be decoded is often the smallest, and would plan a long job as a short one."""
        self._sampled.wait(SECONDS_TO_SAMPLE)
        return sorted(self._sample)[len(self._sample) // 2]

    def _admit(self, height: int, width: int, codec_bytes: int) -> None:
        if self.options.max_memory:
            self._allowance.require_for_picture(height, width, codec_bytes)
        if len(self._sample) < SAMPLED_PICTURES:
            self._sample.append(height * width)
        else:
            self._sampled.set()

    @cached_property
    def _allowance(self) -> Allowance:
        options = self.options
        target = choose_target(
            options.backend, split_devices(options.device)[0], options.precision, self.model
        )
        return allowance_for(self.model, target, Job(), options.max_memory)

    def _release(self) -> None:
        for translator in self.translators:
            translator.release()
