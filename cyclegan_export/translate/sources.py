"""The files of a job, listed as the work needs them, and counted ahead of it."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from cyclegan_export.errors import UsageError
from cyclegan_export.images.listing import Folder, list_folders
from cyclegan_export.translate.names import OutputName, output_names
from cyclegan_export.translate.options import Options

SECONDS_TO_COUNT = 0.5
"""How long the backend waits to learn the size of the job."""
LONG_JOB = 100_000
"""What is taken to be left of a job that cannot be counted in that time."""


class Source(NamedTuple):
    folder: Path
    name: str
    output_folder: Path
    output: OutputName
    error: str | None = None
    """Why `folder` could not be listed, in which case there is no picture."""

    @property
    def path(self) -> Path:
        return self.folder / self.name


class Sources:
    """Holds one folder's names at a time.

    A second walk, in a thread that lasts as long as the `with` block, keeps nothing and finds the total.
    """

    def __init__(self, source: Path, destination: Path, options: Options) -> None:
        self.total: int | None = None
        self.passed_over = self.excluded = 0
        self._source, self._destination, self._options = source, destination, options
        self._counter = threading.Thread(target=self._count, name="cgx_counter")
        self._stopped = False

    def __enter__(self) -> Self:
        self._counter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self._counter.join()

    def __iter__(self) -> Iterator[Source]:
        for folder in self._folders():
            self.passed_over += folder.passed_over
            self.excluded += folder.excluded
            output_directory = self._destination / folder.relative_path
            if folder.error:
                yield Source(folder.path, "", output_directory, OutputName("", "", ""), folder.error)
            outputs = output_names(folder.pictures, self._options.file_format)
            for name, output in zip(folder.pictures, outputs, strict=True):
                yield Source(folder.path, name, output_directory, output)

    def left_after(self, done: int) -> int:
        """An estimate of the files that are still to do."""
        self._counter.join(SECONDS_TO_COUNT)
        return LONG_JOB if self.total is None else max(1, self.total - done)

    def _folders(self) -> Iterator[Folder]:
        return list_folders(
            self._source,
            include=self._options.include,
            exclude=self._options.exclude,
            avoid=self._destination,
        )

    def _count(self) -> None:
        count = 0
        with suppress(UsageError, OSError):  # The other walk meets it too, and reports it.
            for folder in self._folders():
                if self._stopped:
                    return
                count += len(folder.pictures) + bool(folder.error)
            self.total = count
