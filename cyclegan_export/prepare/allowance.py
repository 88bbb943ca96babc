"""How a cap on resident memory is shared out. The constants are a little above measured peaks."""

import sys
from dataclasses import dataclass, replace

from cyclegan_export.errors import PictureError, UsageError
from cyclegan_export.models.spec import GeneratorSpec
from cyclegan_export.pieces.resident import Room, resident_bytes, size_text
from cyclegan_export.prepare.graphs import is_exported
from cyclegan_export.prepare.memory import bytes_a_pixel, default_cap
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.parity import has_reference
from cyclegan_export.prepare.plan import Job, Plan, Tuning, memory_factor, plan_job
from cyclegan_export.prepare.target import Target

MB = 10**6
NETWORK_SHARE = 0.9
"""The rest is for the pictures that are read and written meanwhile."""

PROCESS_BYTES = 200 * MB
TORCH_BYTES = 700 * MB
WEIGHTS_COPIES = 4.5
"""While a graph is made, or loaded as it is."""
MORE_COPIES_IN_TILES = {4: 5, 8: 15}
MOST_COMPILED_BYTES = 300 * MB
"""Saving a compiled graph copies it twice, which a strict cap has no room for. A larger one gains little."""
MIXED_SIZES_MEMORY = 1.5
"""Pictures of many sizes leave holes in a runtime's memory, which a strict cap has to allow for."""

PICTURE_BYTES_A_PIXEL = 6
"""A picture and its translation."""
WINDOW_BYTES = 1 * MB, 4 * 2**20
"""The least and the most for a window's largest map. Beyond that it leaves the processor's cache."""
WINDOWS_IN_A_LANE = 24
"""What a lane holds, in such maps."""
SMALL_PICTURE_PIXELS = 256 * 256


@dataclass(frozen=True)
class Allowance:
    """What one model may take."""

    cap: int
    named: bool
    """Whether the user set the cap. The default one has slack around it, and refuses no small picture."""
    spec: GeneratorSpec | None
    weights_bytes: int
    with_torch: bool
    held_bytes: int = 0
    """What the process held beforehand, pictures apart."""

    @property
    def base(self) -> int:
        """The process with its model, and no picture."""
        loaded = PROCESS_BYTES + self.with_torch * TORCH_BYTES + WEIGHTS_COPIES * self.weights_bytes
        return int(max(loaded, self.held_bytes))

    def least_cap(self, pixels: int, codec_bytes: int = 0) -> float:
        """For a picture in pieces. Its codecs work before and after them."""
        lane = WINDOWS_IN_A_LANE * WINDOW_BYTES[0]
        return max(
            (self.base + lane + PICTURE_BYTES_A_PIXEL * pixels) / NETWORK_SHARE, self.base + codec_bytes
        )

    def require_for_model(self, pixels: int, codec_bytes: int = 0) -> None:
        """Refuse a cap that no picture could meet, and name one that will do for this one."""
        if self.named and self.cap < self.least_cap(0):
            least = size_text(self.least_cap(pixels, codec_bytes))
            why = ", much of it for PyTorch" * self.with_torch
            raise UsageError(f"--max-memory is too low. This model and picture need {least}{why}.")

    def require_for_picture(self, height: int, width: int, codec_bytes: int = 0) -> None:
        self.require_for_model(height * width, codec_bytes)
        if self.named and self.cap < (least := self.least_cap(height * width, codec_bytes)):
            raise PictureError(f"at {width}x{height} it needs a --max-memory of {size_text(least)} or more")

    def least_cap_whole(self, pixels: int, backend: str) -> float:
        """Whichever tuning that cap then allows."""
        tuning = Tuning(tile=8)
        return (self._loaded(tuning) + pixels * self._bytes_a_pixel(backend, tuning)) / NETWORK_SHARE

    def whole_pixels(self, backend: str, tuning: Tuning | None = None) -> int:
        """How many pixels may be run whole at once."""
        pixels = (self.cap * NETWORK_SHARE - self._loaded(tuning)) / self._bytes_a_pixel(backend, tuning)
        return max(int(pixels), 0 if self.named or tuning else SMALL_PICTURE_PIXELS)

    def fit(self, plan: Plan, job: Job, backend: str, cores: int) -> Plan:
        """A CPU's plan, with a lighter tuning and fewer lanes where those would crowd out the pictures."""
        choices = (plan.tuning, plan.tuning._replace(tile=4)) if plan.tuning else ()
        wanted = max(min(job.pixels * plan.lanes, self.whole_pixels(backend) // 2), 1)
        tuning = next((each for each in choices if self.whole_pixels(backend, each) >= wanted), None)
        at_once = self.whole_pixels(backend, tuning)
        plan = plan_job(job, self.spec, backend, "cpu", cores, at_once)
        is_small = self._loaded(tuning) - self.base + self.weights_bytes <= MOST_COMPILED_BYTES
        return replace(plan, tuning=tuning, keeps_compiled=is_small and not self.named)

    def room(self, pixels: int, cores: int) -> Room:
        """For a picture in pieces, from what is free now. Lanes come first, and maps get the rest."""
        loaded = resident_bytes() + 2 * self.weights_bytes + PICTURE_BYTES_A_PIXEL // 2 * pixels
        free = int(self.cap * NETWORK_SHARE) - loaded
        least, most = WINDOW_BYTES
        lanes = max(1, min(cores, free // (WINDOWS_IN_A_LANE * least)))
        window = max(least, min(most, free // (WINDOWS_IN_A_LANE * lanes)))
        return Room(lanes, window, max(free - WINDOWS_IN_A_LANE * lanes * window, 0))

    def _loaded(self, tuning: Tuning | None) -> int:
        return self.base + (MORE_COPIES_IN_TILES[tuning.tile] * self.weights_bytes if tuning else 0)

    def _bytes_a_pixel(self, backend: str, tuning: Tuning | None) -> float:
        holes = MIXED_SIZES_MEMORY if self.named else 1
        return bytes_a_pixel(self.spec) * memory_factor(self.spec, backend, tuning) * holes


def allowance_for(model: Model, target: Target, job: Job, max_memory: int | None) -> Allowance:
    cap = default_cap() if max_memory is None else max_memory
    pictures = cap * (1 - NETWORK_SHARE) + PICTURE_BYTES_A_PIXEL * job.pixels
    # A first use exports the model and runs the reference.
    first_use = model.kind == "weights" and not (has_reference(model, target.device) and is_exported(model))
    return Allowance(
        cap,
        named=max_memory is not None,
        spec=model.card.spec if model.card else None,
        weights_bytes=model.path.stat().st_size,
        with_torch=first_use or target.backend in ("torch", "trt") or "torch" in sys.modules,
        held_bytes=int(resident_bytes() - pictures),
    )
