"""What is to be measured: a model, a sample of pictures, and the settings that can run it here."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cyclegan_export.bundled import SAMPLES
from cyclegan_export.errors import CgxError, PictureError, UsageError
from cyclegan_export.images import Pixels
from cyclegan_export.images.flat import is_flat
from cyclegan_export.images.listing import list_pictures
from cyclegan_export.images.read import Picture, read_picture
from cyclegan_export.prepare.memory import pixels_that_fit
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.plan import Job
from cyclegan_export.prepare.survey import Setting, survey
from cyclegan_export.prepare.target import RUNS_ON
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.options import Options

Reader = Callable[[Path], Picture]


@dataclass(frozen=True)
class Trial:
    model: Model
    settings: list[Setting]
    left_out: dict[str, str]
    """The reason for each backend that has no setting."""
    size: str
    read: Reader
    pictures: dict[Path, Pixels]
    """As the network sees them."""
    unreadable: dict[Path, str]
    """The reason for each."""
    flat: int
    """How many were passed over for being of one colour."""

    @property
    def job(self) -> Job:
        """A long one, of such pictures."""
        return Job(pixels=max(picture.shape[0] * picture.shape[1] for picture in self.pictures.values()))

    @property
    def typical(self) -> Path:
        """The picture of middle size."""
        return sorted(self.pictures, key=lambda path: self.pictures[path].size)[len(self.pictures) // 2]

    @property
    def reference(self) -> str:
        return (
            "PyTorch in fp32 on the CPU" if self.model.kind == "weights" else "the untuned graph on the CPU"
        )

    def __str__(self) -> str:
        model, count = self.model, len(self.pictures)
        name = f"{model.name} ({model.direction})" if model.direction else model.name
        return (
            f"Model {name}, {count} picture{'s' * (count > 1)} at size {self.size}, beside {self.reference}."
        )

    def remarks(self) -> list[str]:
        flat = [f"Passed over for being one flat colour: {self.flat}."] if self.flat else []
        able = RUNS_ON[self.model.kind]
        return flat + [f"Without {name}: {reason}" for name, reason in self.left_out.items() if name in able]


def set_up(
    model: Model,
    source: Path | None,
    count: int,
    reading: Options,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    *,
    with_bf16: bool = False,
    progress: Progress = SILENT,
) -> Trial:
    """`with_bf16` adds that precision, where it may be the fastest, unless `precisions` names any."""
    settings, left_out = survey(backends, reading.device, precisions, model)
    if with_bf16 and not precisions:
        for backend in dict.fromkeys(setting.backend for setting in settings):
            with suppress(CgxError):
                found, _ = survey([backend], reading.device, ["bf16"], model)
                # Most CPUs only emulate it, which torch does many times slower than fp32.
                settings += [each for each in found if each not in settings and each[:2] != ("torch", "cpu")]
    conversion = Conversion(model, reading)
    read = partial(
        read_picture, channels=model.in_channels, value_range=conversion.value_range, scale=conversion.scale
    )
    most_pixels = pixels_that_fit(model.card.spec if model.card else None)
    sample = _take_sample(list_pictures(source or SAMPLES), count, read, most_pixels, progress)
    return Trial(model, settings, left_out, reading.settings_for(model)["size"], read, *sample)


def _take_sample(
    paths: Iterable[Path], count: int, read: Reader, most_pixels: float, progress: Progress
) -> tuple[dict[Path, Pixels], dict[Path, str], int]:
    """The first `count` pictures that can be read and are not flat, and what was passed over."""
    pictures, unreadable, flat = {}, {}, 0
    for path in paths:
        try:
            pixels = read(path).pixels
        except PictureError as error:
            unreadable[path] = str(error)
            progress.warn(f"{path} is left out: {error}")
            continue
        # InstanceNorm amplifies a flat picture's rounding noise, so no two backends agree on it.
        if is_flat(pixels):
            flat += 1
            continue
        height, width, _ = pixels.shape
        if height * width > most_pixels:
            raise UsageError(
                f"The reference runs a picture whole, and at {width}x{height} {path} does not fit in memory. "
                "Give a smaller --size, such as 512."
            )
        pictures[path] = pixels
        if len(pictures) == count:
            break
    if not pictures:
        found = f" ({flat} of one flat colour, {len(unreadable)} unreadable)" if flat or unreadable else ""
        raise UsageError(f"There is no picture to measure on{found}. Name others, or none for the samples.")
    return pictures, unreadable, flat
