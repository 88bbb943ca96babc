"""Scores each direction of a model on a data set's test folders."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from cyclegan_export.backends import Backend
from cyclegan_export.errors import ModelError, UsageError
from cyclegan_export.images import Pixels
from cyclegan_export.images.listing import list_pictures
from cyclegan_export.images.read import measure_range
from cyclegan_export.models.card import Direction
from cyclegan_export.prepare.model import Model
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.quality import signals
from cyclegan_export.quality.directions import WAY_BACK
from cyclegan_export.quality.distances import frechet_distance, kid
from cyclegan_export.quality.features import Features, Vectors
from cyclegan_export.quality.grid import COLUMNS
from cyclegan_export.quality.trial import Reading, Score, Trial

DIVERSITY_PICTURES = 200


@dataclass(frozen=True)
class Result:
    """One direction's figures. None stands for what cannot be measured."""

    pictures: int
    real_pictures: int
    kid: float
    kid_untranslated: float
    fd: float
    fd_untranslated: float
    cycle_error: float | None
    diversity: float | None
    edges: float | None
    worst_edges: list[Score]
    worst_cycles: list[Score]
    extra: list[Score]

    def to_dict(self) -> dict[str, object]:
        return {
            "pictures": self.pictures,
            "real_pictures": self.real_pictures,
            "kid": self.kid,
            "kid_untranslated": self.kid_untranslated,
            "fd": self.fd,
            "fd_untranslated": self.fd_untranslated,
            "cycle_error": self.cycle_error,
            "diversity": self.diversity,
            "edges": self.edges,
            "worst_edges": _serialize_scores(self.worst_edges),
            "worst_cycles": _serialize_scores(self.worst_cycles),
            "extra": _serialize_scores(self.extra),
        }


def _serialize_scores(scores: Sequence[Score]) -> list[dict[str, object]]:
    return [{"file": score.file, "edges": score.edges, "cycle_error": score.cycle_error} for score in scores]


@dataclass(frozen=True)
class RealPictures:
    """What is kept of a test folder."""

    paths: list[Path]
    vectors: Vectors
    thumbnails: list[Pixels]


def list_test_pictures(
    data: Path, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> dict[str, list[Path]]:
    """The files of domains "a" and "b"."""
    folders = {domain: data / f"test{domain.upper()}" for domain in "ab"}
    for folder in folders.values():
        if not folder.is_dir():
            raise UsageError(
                f"There is no folder {folder}. Give a DATA folder that holds testA and testB, "
                "with pictures that the model was not trained on."
            )
    return {domain: list_at_least(2, folder, include, exclude) for domain, folder in folders.items()}


def list_at_least(
    least: int, folder: Path, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> list[Path]:
    paths = list(list_pictures(folder, include=include, exclude=exclude))
    if len(paths) < least:
        raise UsageError(f"{folder} has too few pictures: {len(paths)}. Put at least {least} there.")
    return paths


def make_trials(
    models: Mapping[Direction, Model],
    generators: Mapping[Direction, Backend],
    paths: Mapping[str, Sequence[Path]],
) -> dict[Direction, Trial]:
    cards = {direction: model.card for direction, model in models.items() if model.card}
    known = {direction[1]: card.output_range for direction, card in cards.items()}
    known |= {direction[0]: card.value_range for direction, card in cards.items()}
    ranges = {domain: known.get(domain) or measure_range(files) for domain, files in paths.items()}
    trials = {}
    for direction, model in models.items():
        back = models.get(WAY_BACK[direction])
        if back and back.in_channels != model.out_channels:
            raise ModelError(f"The generators of {model.name} do not fit each other. Name one of the files.")
        # The real pictures get the translations' scale, or the distances would measure sharpness.
        scale = model.scale
        source = Reading(model.in_channels, scale, ranges[direction[0]])
        target = Reading(model.out_channels, scale, ranges[direction[1]])
        trials[direction] = Trial(generators[direction], generators.get(WAY_BACK[direction]), source, target)
    return trials


@dataclass
class Evaluation:
    trials: Mapping[Direction, Trial]
    paths: Mapping[str, Sequence[Path]]
    """The test files of each domain."""
    features: Features
    extra: Sequence[Path] = ()
    progress: Progress = SILENT
    unreadable: dict[Path, str] = field(default_factory=dict, init=False)
    """The files that were left out, and why."""

    def __post_init__(self) -> None:
        self._real: dict[tuple[str, Reading], RealPictures] = {}
        self._done = count(1)
        readings = {side for direction in self.trials for side in self._sides(direction)}
        self._total = sum(len(self.paths[domain]) for domain, _ in readings) + sum(
            len(self.paths[direction[0]]) + len(self.extra) for direction in self.trials
        )

    def score(self, direction: Direction) -> Result:
        trial = self.trials[direction]
        sources, targets = self.real(direction)
        scores: list[Score] = []
        thumbnails: list[Pixels] = []

        def translations() -> Iterator[Pixels]:
            for outcome in trial.run(self._counted(sources.paths), self.unreadable):
                scores.append(Score.of(outcome))
                if len(thumbnails) < DIVERSITY_PICTURES:
                    thumbnails.append(signals.thumbnail(outcome.translation))
                yield outcome.translation

        vectors = self.features(translations())
        with_edges = [score for score in scores if score.edges is not None]
        with_cycles = [score for score in scores if score.cycle_error is not None]
        return Result(
            pictures=len(scores),
            real_pictures=len(targets.paths),
            kid=kid(vectors, targets.vectors),
            kid_untranslated=kid(sources.vectors, targets.vectors),
            fd=frechet_distance(vectors, targets.vectors),
            fd_untranslated=frechet_distance(sources.vectors, targets.vectors),
            cycle_error=signals.mean(score.cycle_error for score in scores),
            diversity=signals.diversity(thumbnails, sources.thumbnails, targets.thumbnails),
            edges=signals.mean(score.edges for score in scores),
            worst_edges=sorted(with_edges, key=lambda score: score.edges or 0)[:COLUMNS],
            worst_cycles=sorted(with_cycles, key=lambda score: -(score.cycle_error or 0))[:COLUMNS],
            extra=[Score.of(outcome) for outcome in trial.run(self._counted(self.extra), self.unreadable)],
        )

    def real(self, direction: Direction) -> list[RealPictures]:
        """The sources and the targets. The two directions share them where they read them alike."""
        for side in self._sides(direction):
            if side not in self._real:
                self._real[side] = self._read(*side)
        return [self._real[side] for side in self._sides(direction)]

    def _sides(self, direction: Direction) -> list[tuple[str, Reading]]:
        trial = self.trials[direction]
        return [(direction[0], trial.source), (direction[1], trial.target)]

    def _read(self, domain: str, reading: Reading) -> RealPictures:
        paths: list[Path] = []
        thumbnails: list[Pixels] = []

        def pictures() -> Iterator[Pixels]:
            for path, picture in reading.each(self._counted(self.paths[domain]), self.unreadable):
                paths.append(path)
                if len(thumbnails) < DIVERSITY_PICTURES:
                    thumbnails.append(signals.thumbnail(picture))
                yield picture
            if len(paths) < 2:
                path = next(path for path in self.paths[domain] if path in self.unreadable)
                raise UsageError(
                    f"Fewer than 2 pictures in test{domain.upper()} can be read. "
                    f"Replace those that cannot, such as {path}: {self.unreadable[path]}."
                )

        return RealPictures(paths, self.features(pictures()), thumbnails)

    def _counted(self, paths: Sequence[Path]) -> Iterator[Path]:
        for path in paths:
            yield path
            self.progress.update(next(self._done), self._total)
