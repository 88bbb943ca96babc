"""The one cache for what is made on demand.

An entry is one file, named for its key and for its own content. So it appears whole or not at all,
and damage to it shows.
"""

import atexit
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import platformdirs
from isal import isal_zlib

from cyclegan_export.errors import UsageError
from cyclegan_export.files import expand_home, make_writable_folder, write_file
from cyclegan_export.prepare.software import software_digest

DEFAULT_CAP_GB = 4.0
# Another process may be about to open an entry that it has just been given.
IN_USE_SECONDS = 600
ABANDONED_SECONDS = 24 * 3600
HASH_LENGTH = 24
CHECKSUM_BLOCK = 1 << 18
# Only these are ever deleted, since CGX_CACHE may name a folder that holds other things.
ENTRY_GLOB = f"{'[0-9a-f]' * HASH_LENGTH}-{'[0-9a-f]' * HASH_LENGTH}*"
SCRATCH_PREFIX = ".cgx-making-"


def cached(key: Sequence[object], suffix: str, make: Callable[[Path], None]) -> Path:
    """The file for `key`. Unless a sound one is there, `make` writes it to the path that it is given.

    The parts of `key` count by their `repr`. The code of cgx and the versions of its runtimes are added.
    """
    folder, name = usable_folder(), _key_name(key, suffix)
    if entry := _sound_entry(folder, name, suffix):
        return entry
    from filelock import FileLock  # Slow to import, and a warm start has no use for it.

    # The lock only spares a second process the same work; entries are safe without it.
    with FileLock(folder / f"{SCRATCH_PREFIX}{name}.lock"):
        if entry := _sound_entry(folder, name, suffix):
            return entry
        with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
            made = Path(scratch, f"entry{suffix}")
            make(made)
            entry = made.replace(folder / _file_name(name, made, suffix))
    _trim(folder)
    return entry


@dataclass(frozen=True)
class MutableEntry:
    """An entry whose content is replaced. It only saves time, so the last writer wins."""

    key: Sequence[object]
    suffix: str

    def read(self) -> bytes | None:
        entry = _sound_entry(usable_folder(), _key_name(self.key, self.suffix), self.suffix)
        with suppress(FileNotFoundError):
            return entry.read_bytes() if entry else None
        return None

    def write(self, content: bytes) -> None:
        if content == self.read():
            return
        with suppress(OSError):
            for entry in _entries(usable_folder(), _key_name(self.key, self.suffix), self.suffix):
                entry.unlink()
            cached(self.key, self.suffix, lambda path: write_file(path, content))


def is_cached(key: Sequence[object], suffix: str) -> bool:
    """Whether `cached` would have nothing to make, unless the entry is damaged. It is not read."""
    return any(_entries(usable_folder(), _key_name(key, suffix), suffix))


def remembered_digest(path: Path) -> str:
    """A file's SHA-256. Its checksum and its time together tell, much sooner, that it is one seen before."""
    with path.open("rb") as file:

        def make(destination: Path) -> None:
            file.seek(0)
            destination.write_text(hashlib.file_digest(file, "sha256").hexdigest())

        return cached(
            ["digest", os.fstat(file.fileno()).st_mtime_ns, _checksum(file)], ".txt", make
        ).read_text()


def cache_folder() -> Path:
    """Where the cache lives, if that folder can be written. Nothing is created."""
    return expand_home(os.environ.get("CGX_CACHE") or platformdirs.user_cache_dir("cgx")).absolute()


def cap_bytes() -> int:
    text = os.environ.get("CGX_CACHE_GB") or DEFAULT_CAP_GB
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError) as error:
        raise UsageError(f"CGX_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as 10.") from error


def used_bytes() -> int:
    return sum(status.st_size for _, status in _by_age(cache_folder(), ENTRY_GLOB))


def usable_folder() -> Path:
    folder = cache_folder()
    if make_writable_folder(folder):
        return folder
    if os.environ.get("CGX_CACHE"):
        raise UsageError(f"CGX_CACHE is {folder}, which is not a folder that can be written. Name another.")
    return _private_folder()


def outlasts_process() -> bool:
    return usable_folder() == cache_folder()


@cache
def _private_folder() -> Path:
    # A fixed name in the shared temporary folder would let another user plant entries.
    folder = Path(tempfile.mkdtemp(prefix="cgx-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _key_name(key: Sequence[object], suffix: str) -> str:
    return hashlib.sha256(repr((software_digest(), *key, suffix)).encode()).hexdigest()[:HASH_LENGTH]


def _file_name(name: str, file: Path, suffix: str) -> str:
    with file.open("rb") as stream:
        return f"{name}-{_checksum(stream):0{HASH_LENGTH}x}{suffix}"


def _checksum(stream: BinaryIO) -> int:
    """The length and a CRC. Each start reads all that it uses, and SHA-256 would take six times as long."""
    crc = 0
    while block := stream.read(CHECKSUM_BLOCK):
        crc = isal_zlib.crc32(block, crc)
    return stream.tell() << 32 | crc


def _entries(folder: Path, name: str, suffix: str) -> Iterator[Path]:
    return folder.glob(f"{name}-*{suffix}")


def _sound_entry(folder: Path, name: str, suffix: str) -> Path | None:
    for entry in _entries(folder, name, suffix):
        with suppress(FileNotFoundError):  # Another process may be trimming.
            with suppress(
                PermissionError
            ):  # Another user's entry serves, though it cannot be marked as used.
                os.utime(entry)
            if entry.name == _file_name(name, entry, suffix):
                return entry
            entry.unlink()
    return None


def _trim(folder: Path) -> None:
    """Delete the entries unused for longest until the cache is within its cap, and what killed jobs left."""
    entries, now = _by_age(folder, ENTRY_GLOB), time.time()
    excess = sum(status.st_size for _, status in entries) - cap_bytes()
    for entry, status in entries:
        if excess > 0 and now - status.st_mtime > IN_USE_SECONDS:
            with suppress(OSError):
                entry.unlink()
                excess -= status.st_size
    for leftover, status in _by_age(folder, f"{SCRATCH_PREFIX}*"):
        if now - status.st_mtime > ABANDONED_SECONDS:
            with suppress(OSError):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def _by_age(folder: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda pair: pair[1].st_mtime)
