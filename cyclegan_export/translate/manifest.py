"""The file that `--manifest` names: one JSON line for each outcome, as it comes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import TextIO

from cyclegan_export.errors import PictureError, UsageError
from cyclegan_export.files import check_output_path, matches_signature
from cyclegan_export.images.formats import SUFFIXES, identify
from cyclegan_export.prepare.model import ENGINE_SUFFIXES
from cyclegan_export.translate.destination import stop_if_disk_is_full
from cyclegan_export.translate.outcomes import Outcome

_START = b'{"source": '
_BYTES_HELD_IN_MEMORY = 1 << 20
_PROTECTED_SUFFIXES = (
    *SUFFIXES,
    *ENGINE_SUFFIXES,
    *(f"{suffix}.json" for suffix in ENGINE_SUFFIXES),
    *(".onnx", ".onnx.data", ".onnx_data", ".safetensors", ".pth", ".pth.tar", ".pt", ".ckpt"),
)


class Manifest:
    """Holds its lines back until `open`, since a job that cannot start must write nothing."""

    def __init__(self, path: Path | None, model_path: Path, *, overwrite: bool) -> None:
        if path:
            if _is_image_or_model(path, model_path):
                raise UsageError(
                    f"--manifest {path} names an image or model file, which even --overwrite does not "
                    "replace. Name another file, such as manifest.jsonl."
                )
            check_output_path(
                path,
                lambda file: overwrite or matches_signature(file, _START),
                conflict="exists and is no manifest, so only --overwrite replaces it",
                advice="Name another file with --manifest.",
                in_place=True,
            )
        self._path = path
        self._file: TextIO | None = None
        self._held = SpooledTemporaryFile(_BYTES_HELD_IN_MEMORY, "w+")  # noqa: SIM115 (see `close`)

    def open(self) -> None:
        if not self._path or self._held.closed:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("w", encoding="utf-8", buffering=1)
        except OSError as error:
            raise UsageError(
                f"{self._path} cannot be written ({error.strerror}). Name another file with --manifest."
            ) from error
        self._held.seek(0)
        self._write(self._held)

    def add(self, outcome: Outcome) -> None:
        if self._path and not self._held.closed:
            self._write([outcome.to_json() + "\n"])

    def close(self) -> None:
        self._held.close()
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, lines: Iterable[str]) -> None:
        assert self._path
        try:
            (self._file or self._held).writelines(lines)
        except OSError as error:
            place = self._path if self._file else Path(gettempdir())
            with suppress(OSError):
                self.close()
            stop_if_disk_is_full(error, place)
            raise


def _is_image_or_model(path: Path, model_path: Path) -> bool:
    # The suffix also protects an output that this job has yet to write.
    if any(name.lower().endswith(_PROTECTED_SUFFIXES) for name in (path.name, os.path.realpath(path))):
        return True
    with suppress(OSError, PictureError):
        if path.is_file():  # Reading a pipe would block.
            with path.open("rb") as file:
                return path.samefile(model_path) or bool(identify(file))
    return False
