"""A run's folder: its lock, its saved state, its weights and its snapshots."""

import pickle
import re
import shutil
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn
from torch.utils.serialization import config as serialization_config

from cyclegan_export.errors import ModelError, UsageError
from cyclegan_export.files import PARTIAL_GLOB, atomic, check_output_path
from cyclegan_export.models.card import Card, Direction, read_card
from cyclegan_export.models.weights import save_weights
from cyclegan_export.train.recipe import Settings

FORMAT_VERSION = 1
SNAPSHOTS_KEPT = 4
RECIPE_HEADER = re.compile(rb"# \d+ steps in all\.")
# What zipfile and torch.load raise for a corrupt header, which no checksum covers.
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
DOS_DIRECTORY_ATTRIBUTE = 0x10
# Top-level key of state.pt -> attribute of State. The keys are the file format and never change.
STATE_ATTRIBUTES = {
    "settings": "settings",
    "open_settings": "open_settings",
    "cards": "cards",
    "fingerprints": "fingerprints",
    "seconds": "seconds",
    "trainer": "trainer",
    "pools": "pools",
}


@dataclass(frozen=True)
class State:
    """All that an exact resume needs."""

    settings: Settings
    open_settings: Settings
    cards: dict[Direction, str]
    fingerprints: list[str]
    seconds: float
    trainer: dict[str, Any]
    pools: list[dict[str, Any]]
    """One for each process."""


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recipe_file = folder / "recipe.toml"
        self._state_file = folder / "state.pt"
        self._lock = FileLock(folder / ".lock")

    def lock(self) -> None:
        """Keep other processes out, until `unlock` or the end of this one."""
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(
                f"Another process is training {self.folder}. Stop it, or choose another --name."
            ) from None

    def unlock(self) -> None:
        self._lock.release(force=True)

    def require_unused(self) -> None:
        names = {path.name for path in self.folder.glob("[!.]*")}
        has_results = names & {self._state_file.name, "ab.safetensors", "ba.safetensors", "best", "snapshots"}
        if has_results or (names and self.recipe_file.name not in names):
            raise UsageError(
                f"{self.folder} is in use, and holds no state.pt to resume from. Choose another --name; "
                f"to go on from weights that are there, add --from {self.folder}."
            )
        check_output_path(
            self.recipe_file,
            lambda file: bool(RECIPE_HEADER.match(file.read_bytes())),
            conflict="was not written by cgx train",
            advice="Choose another --name or --runs.",
        )

    def begin(self, recipe_toml: str) -> None:
        for leftover in self.folder.rglob(PARTIAL_GLOB):
            if "export" not in leftover.relative_to(self.folder).parts:  # An export may be under way.
                leftover.unlink()
        with atomic(self.recipe_file) as partial:
            partial.write_text(recipe_toml, encoding="utf-8")

    def load_state(self) -> State | None:
        if not self._state_file.exists():
            return None
        try:
            values = _load_verified_archive(self._state_file)
        except (*ARCHIVE_ERRORS, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(
                f"{self._state_file} is damaged or cut off ({cause}). "
                f"Copy it again, or go on from the weights with --from {self.folder} and a new --name."
            ) from error
        version = values.pop("format_version", None)
        if isinstance(version, int) and version > FORMAT_VERSION and "fingerprints" in values:
            raise ModelError(f"A later cgx saved {self.folder}. Upgrade cgx.")
        if version != FORMAT_VERSION or values.keys() != STATE_ATTRIBUTES.keys():
            raise ModelError(
                f"{self._state_file} was not saved by cgx train, so it cannot be resumed. Choose another "
                f"--name; to fine-tune the generators in it, add --from {self._state_file}."
            )
        return State(**{STATE_ATTRIBUTES[key]: value for key, value in values.items()})

    def save_state(self, state: State) -> None:
        values = {key: getattr(state, attribute) for key, attribute in STATE_ATTRIBUTES.items()}
        with atomic(self._state_file, durable=True) as partial, partial.open("wb") as file:
            try:
                with serialization_config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
                    torch.save({"format_version": FORMAT_VERSION, **values}, file)
            except RuntimeError as error:  # torch hides a full disk behind an error of its own.
                raise error.__context__ or error from None

    def save_generators(
        self, generators: nn.Module, cards: Mapping[Direction, Card], place: str = ""
    ) -> None:
        for direction, card in cards.items():
            weights = generators.get_submodule(direction).state_dict()
            save_weights(self.folder / place / f"{direction}.safetensors", weights, card)

    def is_reviewed(self) -> bool:
        """Whether the last save got as far as its last file, the report."""
        report = self.folder / "report.html"
        return report.exists() and report.stat().st_mtime >= self._state_file.stat().st_mtime

    def keep_snapshot(self, generators: nn.Module, cards: Mapping[Direction, Card], step: int) -> None:
        """Add a snapshot, and thin out the older ones so that they stay spread over the whole run."""
        self.save_generators(generators, cards, f"snapshots/step-{step}")
        names = (path.name.removeprefix("step-") for path in self.folder.glob("snapshots/step-*"))
        steps = [0, *sorted(int(name) for name in names if name.isdecimal())]
        if len(steps) - 1 > SNAPSHOTS_KEPT:
            shutil.rmtree(self.folder / f"snapshots/step-{least_missed(steps)}")

    def keep_if_best(self, generators: nn.Module, cards: Mapping[Direction, Card], kid: float) -> None:
        # By the file that is written last, so that a save that was cut short is redone.
        best = self.folder / f"best/{list(cards)[-1]}.safetensors"
        try:
            card = read_card(best)
        except ModelError:  # The file is missing or damaged.
            card = None
        if card is None or kid < float(card.origin.get("held_out_kid", "inf")):
            scored = {d: replace(c, origin=c.origin | {"held_out_kid": kid}) for d, c in cards.items()}
            self.save_generators(generators, scored, "best")


def _load_verified_archive(path: Path) -> dict[str, Any]:
    """Load a torch archive after verifying its checksums, which torch.load ignores.

    Returns an empty dict for an intact file that is not a dict of plain data in the zip format.
    """
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:
            return {}
        with zipfile.ZipFile(file) as archive:
            # A program can disable torch's checksums, which leaves all of them at 0.
            if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                raise zipfile.BadZipFile(f"checksum mismatch in {name}")
            # torch.load leaves the tensor of an entry with this attribute uninitialized.
            if any(entry.external_attr & DOS_DIRECTORY_ATTRIBUTE for entry in archive.infolist()):
                raise zipfile.BadZipFile("an entry is marked as a directory")
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        return {}
    return content if isinstance(content, dict) else {}


def least_missed(steps: Sequence[int]) -> int:
    """Of rising `steps`, the one whose loss leaves the smallest gap. Never the first or the last."""
    return steps[min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1])]
