"""What a run tells of itself: metrics, sample grids, held-out KID, warnings and the report."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from cyclegan_export.backends import Backend
from cyclegan_export.errors import UnavailableError
from cyclegan_export.images import Pixels
from cyclegan_export.images.write import write_picture
from cyclegan_export.models.card import Direction
from cyclegan_export.progress import Progress
from cyclegan_export.quality import features
from cyclegan_export.quality.batches import translate_each
from cyclegan_export.quality.directions import WAY_BACK
from cyclegan_export.quality.distances import kid
from cyclegan_export.quality.grid import COLUMNS, grid
from cyclegan_export.train.alarms import alarms, grace_steps, measure
from cyclegan_export.train.history import History
from cyclegan_export.train.page import run_page
from cyclegan_export.train.run import least_missed

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

SIGNAL_PICTURES = 16
LEAST_FOR_KID = 10
MOST_GRID_STEPS = 50


class Monitor:
    """Writes into a run's folder. It draws no random numbers, so that watching a run never changes it.

    `held_out` has a uint8 [N, H, W, C] batch for "a" and for "b". `step` is where the run starts or resumes:
    whatever was recorded after it is dropped. With a larger `batch_size` the warnings start sooner.
    `training_images` make up the sample that the warnings are based on where few images are held out.
    """

    def __init__(
        self,
        folder: Path,
        *,
        title: str,
        held_out: Mapping[str, Pixels],
        step: int,
        progress: Progress,
        batch_size: int = 1,
        training_images: Mapping[str, Sequence[Pixels]] | None = None,
    ) -> None:
        self.folder, self.title, self.progress = folder, title, progress
        self.held_out = {domain: list(batch) for domain, batch in held_out.items()}
        self.signal_images = {
            domain: _select_signal_images(images, (training_images or {}).get(domain, []))
            for domain, images in self.held_out.items()
        }
        self.grace_steps = grace_steps(batch_size)
        self.history = History(folder / "metrics.jsonl", step)
        self.samples = Samples(folder / "samples", step)
        self.board = _open_tensorboard(folder / "tensorboard", step)
        self.features: features.Features | None = None
        self.real: dict[str, features.Vectors] = {}
        self.no_kid: str | None = None
        if min(map(len, held_out.values())) < LEAST_FOR_KID:
            self.no_kid = f"KID is not measured: it needs {LEAST_FOR_KID} held-out pictures of each domain."

    def log(self, step: int, seconds: float, values: Mapping[str, float]) -> None:
        """Record the losses, each as its mean since the last call."""
        self.history.add(step, seconds, values)
        self._to_board("train", step, values)

    def review(
        self, step: int, total_steps: int, generators: Mapping[Direction, Backend], device: str
    ) -> float | None:
        """Write the grids, warn, rewrite the report, and return the held-out KID if it can be measured."""
        self._load_features(device)
        measured: dict[str, float] = {}
        for direction, generator in generators.items():
            held_out, signal_images = self.held_out[direction[0]], self.signal_images[direction[0]]
            translations = translate_each(generator, held_out if self.features else held_out[:COLUMNS])
            self._save_grid(step, direction, translations[:COLUMNS], generators.get(WAY_BACK[direction]))
            signal_translations = translate_each(generator, signal_images)
            measured |= measure(direction, self.signal_images, signal_translations, self.history.curves)
            if self.features:
                measured[f"kid_{direction}"] = kid(self.features(translations), self.real[direction[1]])
        if self.features:
            measured["kid"] = fmean(measured[f"kid_{direction}"] for direction in generators)
            measured["kid_untranslated"] = kid(self.real["a"], self.real["b"])

        faults = alarms(measured, one_way=len(generators) == 1) if step >= self.grace_steps else []
        for fault in faults:
            if fault.key not in self.history.warned:
                self.progress.warn(fault.message)
        self.history.add(step, self.history.seconds, measured, [fault.key for fault in faults])
        self._to_board("review", step, measured)
        page = run_page(
            self.title,
            step,
            total_steps,
            self.grace_steps,
            self.history,
            faults,
            self.samples.files,
            self.no_kid,
        )
        page.save(self.folder / "report.html")
        return measured.get("kid")

    def close(self) -> None:
        if self.board:
            self.board.close()

    def _load_features(self, device: str) -> None:
        if self.features or self.no_kid:
            return
        try:
            extract = features.load_features("dinov2", device, self.progress)
        except UnavailableError as error:
            self.no_kid = f"Training goes on without KID. {error}"
            self.progress.note(self.no_kid)
        else:
            self.real = {domain: extract(pictures) for domain, pictures in self.held_out.items()}
            self.features = extract

    def _save_grid(
        self, step: int, direction: Direction, translations: Sequence[Pixels], way_back: Backend | None
    ) -> None:
        rows = {"input": self.held_out[direction[0]][:COLUMNS], "translation": translations}
        if way_back:
            rows["reconstruction"] = translate_each(way_back, translations)
        self.samples.add(step, direction, grid(rows))

    def _to_board(self, group: str, step: int, values: Mapping[str, float]) -> None:
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(f"{group}/{name}", value, step)


class Samples:
    """The grids in samples/, thinned so that a long run keeps a bounded number, spread over its length."""

    def __init__(self, folder: Path, step: int) -> None:
        self.folder = folder
        self.files: dict[int, dict[str, Path]] = {}
        for path in sorted(folder.glob("step-*.jpg")):
            if match := re.fullmatch(r"step-(\d+)-(ab|ba)", path.stem):
                self.files.setdefault(int(match[1]), {})[match[2]] = path
        for later in [saved for saved in self.files if saved > step]:
            self._drop(later)

    def add(self, step: int, direction: Direction, picture: Pixels) -> None:
        path = self.folder / f"step-{step:08}-{direction}.jpg"
        write_picture(path, picture)
        self.files.setdefault(step, {})[direction] = path
        if len(steps := list(self.files)) > MOST_GRID_STEPS:
            self._drop(least_missed(steps))

    def _drop(self, step: int) -> None:
        for path in self.files.pop(step).values():
            path.unlink(missing_ok=True)


def _select_signal_images(held_out: Sequence[Pixels], training_images: Sequence[Pixels]) -> list[Pixels]:
    """Return up to SIGNAL_PICTURES images, held-out ones first. Duplicates would hide a mode collapse."""
    distinct_images = {image.tobytes(): image for image in (*held_out, *training_images)}
    return list(distinct_images.values())[:SIGNAL_PICTURES]


def _open_tensorboard(folder: Path, step: int) -> "SummaryWriter | None":
    if not find_spec("tensorboard"):
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder), purge_step=step + 1)
