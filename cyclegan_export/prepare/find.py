"""From what the user gave as MODEL to a Model."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cyclegan_export import bundled
from cyclegan_export.errors import ModelError, UsageError
from cyclegan_export.models.card import DIRECTIONS, Card, Direction, read_card
from cyclegan_export.models.foreign.junyanz_run import generators_in
from cyclegan_export.models.io_ranges import (
    INFER_RANGES,
    Interval,
    RequestedRanges,
    reject_requested_ranges,
    validate_range,
)
from cyclegan_export.prepare.model import Model, read_model
from cyclegan_export.progress import SILENT, Progress

BUNDLED = "bundled"


def find_model(
    name: Model | str | Path | None = None,
    direction: Direction | None = None,
    *,
    input_range: Interval | None = None,
    output_range: Interval | None = None,
    runs: str | Path | None = None,
    progress: Progress = SILENT,
) -> Model:
    """One generator. With no `name`, the newest run's; with no `direction`, the first that there is.

    `input_range` and `output_range` are a third-party ONNX graph's (black, white) values. None infers them.
    """
    ranges = RequestedRanges(
        validate_range("input_range", input_range), validate_range("output_range", output_range)
    )
    if direction not in (None, *DIRECTIONS):
        raise UsageError(f"There is no direction {direction!r}. Use ab or ba.")
    if isinstance(name, Model):
        if any(ranges):
            name = _read_file(name.name, name.source, progress, ranges)
        return _in_direction(name, direction)
    name, place = _locate(name, runs_folder(runs), progress)
    if place.is_dir():
        reject_requested_ranges(place, ranges)
        files = _generators(place)
        direction = direction or next(iter(files))
        if direction not in files:
            raise ModelError(
                f"The model {name} has only direction {next(iter(files))}. "
                "Leave out --direction, or name another model."
            )
        return _read_from_folder(name, place, direction, files[direction])
    return _in_direction(_read_file(name, place, progress, ranges), direction)


def find_directions(
    name: Model | str | Path | None, *, runs: str | Path | None = None, progress: Progress = SILENT
) -> dict[Direction, Model]:
    """Each generator that MODEL has. A single file that does not say which it is counts as ab."""
    if isinstance(name, Model):
        return {name.direction or "ab": name}
    name, place = _locate(name, runs_folder(runs), progress)
    if place.is_dir():
        return {d: _read_from_folder(name, place, d, file) for d, file in _generators(place).items()}
    model = _read_file(name, place, progress)
    return {model.direction or "ab": model}


def runs_folder(runs: str | Path | None = None) -> Path:
    return Path(runs or os.environ.get("CGX_RUNS") or "checkpoints")


def list_runs(runs: Path) -> list[Path]:
    """The runs that have saved a generator, the most recently saved first."""
    saved = {
        folder: max(file.stat().st_mtime_ns for file in files.values())
        for folder in sorted(runs.glob("[!.]*"))
        if (files := _generators(folder))
    }
    return sorted(saved, key=saved.__getitem__, reverse=True)


def _in_direction(model: Model, direction: Direction | None) -> Model:
    if direction not in (None, model.direction or "ab"):
        fact = f"is direction {model.direction}" if model.direction else "does not say which direction it is"
        raise ModelError(
            f"{model.name} holds one generator, and {fact}. "
            f"Leave out --direction to use it as it is, or name the run or the file that has {direction}."
        )
    return model


def _locate(name: str | Path | None, runs: Path, progress: Progress) -> tuple[str, Path]:
    """The name to print, and a file or a folder of generators."""
    if name is None:
        saved_runs = list_runs(runs)
        newest = next(iter(saved_runs), None)
        if newest:
            _warn_if_unfinished(newest, saved_runs[1:], progress)
        _warn_of_unsaved_runs(runs, newest, progress)
        if newest:
            return newest.name, newest
        name = BUNDLED
    if str(name) == BUNDLED:
        if not _generators(bundled.FOLDER):
            raise ModelError(
                "This install of cgx lacks its bundled model. Install it again, or name a model."
            )
        return BUNDLED, bundled.FOLDER
    # A run is named after its data folder, so a folder of that name that is no model must not hide it.
    places = [Path(name), runs / name] if str(name) else []
    for place in places:
        if place.is_file() or _generators(place):
            return str(name), place
    for place in reversed(places):
        if (place / "recipe.toml").is_file():
            raise ModelError(
                f"The run {name} has saved no weights yet. Let `cgx train` reach its first save."
            )
        if place.is_dir():
            raise ModelError(
                f"The folder {place} holds no ab.safetensors, ba.safetensors or *_net_G*.pth. "
                "Name a run's folder, or the model's file itself."
            )
    known = ", ".join(run.name for run in list_runs(runs)[:10])
    others = (
        f"The runs there are: {known}." if known else "Train one, set --runs, or use the model `bundled`."
    )
    raise ModelError(f"There is no model {str(name)!r}: it is no file, and no run in {runs}. {others}")


def _warn_if_unfinished(newest: Path, older_runs: list[Path], progress: Progress) -> None:
    if not (status := _describe_unfinished(newest, _read_run_card(newest))):
        return
    message = f"The newest run, {newest.name}, is unfinished: it is at {status}."
    for run in older_runs:
        with suppress(ModelError):  # A damaged run that is not in use must not stop the command.
            if not _describe_unfinished(run, _read_run_card(run)):
                message += f" To use the newest finished run, name the model {run.name}."
                break
    progress.warn(message)


def _read_run_card(run: Path) -> Card | None:
    weights = next(iter(_generators(run).values()))
    return read_card(weights) if weights.suffix == ".safetensors" else None


def _describe_unfinished(run: Path, card: Card | None) -> str | None:
    """Return "step N of TOTAL" if the weights with `card` were saved before the end of `run`."""
    try:
        recipe = (run / "recipe.toml").read_text("utf-8", "replace")
    except OSError:
        return None
    # For a length in epochs, `steps` is 0 and only the header comment has the total.
    match = re.search(r"^(?:# (?=\d+ steps)|steps *= *)(\d+)", recipe, re.MULTILINE)
    step = card.origin.get("step") if card else None
    if match and isinstance(step, int) and step < int(match[1]):
        return f"step {step:,} of {int(match[1]):,}"
    return None


def _warn_of_unsaved_runs(runs: Path, newest: Path | None, progress: Progress) -> None:
    saved_at = max(file.stat().st_mtime for file in _generators(newest).values()) if newest else 0
    for recipe in runs.glob("*/recipe.toml"):
        if recipe.stat().st_mtime > saved_at and not _generators(recipe.parent):
            progress.warn(f"The run {recipe.parent.name} has saved no weights yet, so it is passed over.")


def _generators(folder: Path) -> dict[Direction, Path]:
    # Runs may share a disk with folders that are closed to us, such as lost+found.
    if not (folder.is_dir() and os.access(folder, os.X_OK)):
        return {}
    files = {direction: folder / f"{direction}.safetensors" for direction in DIRECTIONS}
    if ours := {direction: file for direction, file in files.items() if file.is_file()}:
        return ours
    return generators_in(folder)


def _read_file(name: str, file: Path, progress: Progress, ranges: RequestedRanges = INFER_RANGES) -> Model:
    model = read_model(file, name, ranges)
    if model.range_note:
        progress.note(model.range_note)
    if model.caveat:
        progress.warn(model.caveat)
    return model


def _read_from_folder(name: str, folder: Path, direction: Direction, file: Path) -> Model:
    model = read_model(file, name)
    if model.direction not in (None, direction):
        raise ModelError(
            f"{file} is direction {model.direction}, its card says. Rename it, or name the file."
        )
    run = None if folder == bundled.FOLDER else folder
    return replace(model, direction=direction, run=run, unfinished=_describe_unfinished(folder, model.card))
