"""Maps that wait on disk."""

import errno
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from cyclegan_export.errors import PictureError
from cyclegan_export.pieces.resident import size_text
from cyclegan_export.pieces.stages import Array, Window

IN_MEMORY = ("tmpfs", "ramfs")
LASTING_TEMPORARY_FOLDER = Path("/var/tmp")
ADVICE = "set CGX_CACHE to a folder on a disk with more room, or raise --max-memory"


class Spill:
    """A file with no name, so it is gone however the process ends. Mapped, it would count as resident."""

    def __init__(self, shape: tuple[int, int, int], dtype: str, folder: Path) -> None:
        self._shape, self._dtype, self._folder = shape, np.dtype(dtype), folder
        with self._explained():
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (until `close`)
        self._position = threading.Lock()

    def __getitem__(self, window: Window) -> Array:
        rows, columns = window
        cells = np.empty((rows.stop - rows.start, columns.stop - columns.start, self._shape[2]), self._dtype)
        self._transfer(window, cells, writing=False)
        return cells

    def __setitem__(self, window: Window, cells: Array) -> None:
        self._transfer(window, cells, writing=True)

    def close(self) -> None:
        self._file.close()

    def _transfer(self, window: Window, cells: Array, *, writing: bool) -> None:
        _, width, channels = self._shape
        with self._explained():
            for y, row in enumerate(cells, window[0].start):
                offset = (y * width + window[1].start) * channels * self._dtype.itemsize
                if self._move(row.data, offset, writing) < row.nbytes:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _move(self, row: memoryview, offset: int, writing: bool) -> int:
        if sys.platform != "win32":
            return (os.pwritev if writing else os.preadv)(self._file.fileno(), [row], offset)
        with self._position:
            self._file.seek(offset)
            return (self._file.write if writing else self._file.readinto)(row)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = f"its pieces cannot be kept in {self._folder} ({error.strerror}); {ADVICE}"
            raise PictureError(reason) from error


def spill_folder(preferred: Path, size: int) -> Path:
    """A folder on a real disk with room for `size` bytes."""
    folders = (preferred, LASTING_TEMPORARY_FOLDER)
    folder = next((each for each in folders if os.access(each, os.W_OK) and not _is_in_memory(each)), None)
    if folder is None:
        raise PictureError(f"its pieces need {size_text(size)} of disk, and {preferred} is none; {ADVICE}")
    if shutil.disk_usage(folder).free < size:
        raise PictureError(f"its pieces need {size_text(size)} of disk, which {folder} lacks; {ADVICE}")
    return folder


def _is_in_memory(folder: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[place] for place in (folder, *folder.parents) if place in kinds), "") in IN_MEMORY
