"""What is checked of SRC and DST before any work, and what stops it midway."""

import errno
import fnmatch
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from cyclegan_export.errors import CgxError, UsageError
from cyclegan_export.files import PARTIAL_GLOB
from cyclegan_export.images.write import WRITABLE
from cyclegan_export.translate.lock import LOCK_DIRECTORY_NAME
from cyclegan_export.translate.stamps import Stamp, read_stamp

FOLDERS_TO_SAMPLE = 200
"""Of those that the job does not write to, since DST may be as large as a home folder."""
STAMPS_TO_READ = 2000
"""Beyond these, one for each folder, so that a long job resumes at once. Each is checked in its turn."""


class DiskError(CgxError):
    """The disk will take no more, so there is no use in trying the next picture."""


@dataclass
class Survey:
    """What earlier jobs left in DST."""

    done: int = 0
    """An estimate, by their names alone, of the sources that have an output."""
    partials: list[Path] = field(default_factory=list)
    locked_directories: list[Path] = field(default_factory=list)
    """Subdirectories that this job writes to, and that are or were another job's DST."""
    stranger: Path | None = None
    """An output of other settings, in a subfolder that this job leaves alone."""


def stop_if_disk_is_full(error: OSError, file: Path) -> None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        fix = "Make that disk writable" if error.errno == errno.EROFS else "Make room on that disk"
        raise DiskError(f"{file} cannot be written ({error.strerror}). {fix}.") from error


def check_places(source: Path, destination: Path) -> None:
    if not source.exists():
        raise UsageError(f"There is no file or folder {source}.")
    nearest = next(path for path in (destination, *destination.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is not a folder. DST names the folder that the pictures are written to.")
    if nearest is not destination:
        if not source.is_dir() and destination.suffix[1:].lower() in WRITABLE:
            raise UsageError(
                f"DST names a folder, not a picture such as {destination.name}. See also --format."
            )
        if not os.access(nearest, os.W_OK):
            raise UsageError(f"You may not write in {nearest}. Choose another DST.")
        return
    if source.samefile(destination):
        raise UsageError("SRC and DST are the same folder. Choose another DST; it may lie inside SRC.")
    inner, outer = source.resolve(), destination.resolve()
    if inner.is_relative_to(outer) and (nested := source / inner.relative_to(outer)).is_dir():
        raise UsageError(
            f"The outputs for {nested} would land among the pictures in SRC. Choose another DST."
        )


def survey(source: Path, destination: Path, settings: dict[str, str] | None) -> Survey:
    """Look through the folders that the job may write to, and stop at an output not made with `settings`."""
    found, apart, stamps = Survey(), list[Path](), 0
    root_length, visited_links = len(str(destination)), set[str]()
    for directory_name, subdirectories, names in os.walk(str(destination), followlinks=True):
        directory = Path(directory_name)
        if os.path.islink(directory_name):  # noqa: PTH114 (never raises)
            if (target := os.path.realpath(directory_name)) in visited_links:
                subdirectories.clear()
                continue
            visited_links.add(target)
        # `Path.relative_to` takes time quadratic in the depth.
        relative_path = directory_name[root_length:].lstrip(os.sep)
        mirrored = source / relative_path
        if relative_path and LOCK_DIRECTORY_NAME in subdirectories:
            found.locked_directories.append(directory)
        shared = {name for name in subdirectories if os.path.isdir(mirrored / name)}  # noqa: PTH112 (never raises)
        apart += (
            directory / name for name in subdirectories if name not in shared and not name.startswith(".")
        )
        subdirectories[:] = sorted(shared)
        found.partials += (directory / name for name in fnmatch.filter(names, PARTIAL_GLOB))
        if settings and (outputs := list(filter(_named_like_output, names))):
            for name in outputs[: max(1, STAMPS_TO_READ - stamps)]:
                if stamp := read_stamp(directory / name):
                    stamp.require(settings, directory / name)
                    stamps += 1
            with suppress(OSError):  # SRC is one file, or the job will report the directory.
                found.done += len(_stems(outputs) & _stems(os.listdir(mirrored)))  # noqa: PTH208 (no Paths)
    if settings and source.is_dir():
        found.stranger = next((file for file, stamp in _samples(apart) if stamp.settings != settings), None)
    return found


def _samples(folders: list[Path]) -> Iterator[tuple[Path, Stamp]]:
    """One output from each folder under `folders`, which is enough since none is mixed."""
    for place, _, names in islice((step for top in folders for step in os.walk(top)), FOLDERS_TO_SAMPLE):
        if (name := next(filter(_named_like_output, names), None)) and (
            stamp := read_stamp(Path(place, name))
        ):
            yield Path(place, name), stamp


def _stems(names: list[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in names}


def _named_like_output(name: str) -> bool:
    return name.rpartition(".")[2].lower() in WRITABLE
