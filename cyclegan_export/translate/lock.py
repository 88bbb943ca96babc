"""Keeps jobs with different models or options from writing into one directory at the same time.

filelock has no lock that only equal jobs can share. So each job holds a lock file of its own, named after
its settings, and then checks the others. Of two conflicting jobs, the later one always sees the earlier.
"""

import hashlib
import json
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from cyclegan_export.errors import UsageError
from cyclegan_export.files import hold_flock, write_file
from cyclegan_export.progress import Progress

LOCK_DIRECTORY_NAME = ".cgx-locks"
_MAX_ACQUIRE_ATTEMPTS = 5
_PROBE_TIMEOUT_SECONDS = 0.1
"""Another job may hold a stale lock briefly, in order to remove it."""
_TIE_TIMEOUT_SECONDS = 0.5
"""Two jobs that start together see each other. One waits this long for the other to exit."""


class DestinationLock:
    """A context manager. On exit it removes its files, and the directories that it created, if empty."""

    def __init__(self, source: Path, destination: Path, settings: dict[str, str], progress: Progress) -> None:
        self._source, self._destination, self._progress = source.absolute(), destination.resolve(), progress
        self._settings_hash = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
        name = f"{self._settings_hash}-{secrets.token_hex(8)}.lock"
        self._path = self._destination / LOCK_DIRECTORY_NAME / name
        self._lock = FileLock(self._path, mode=0o644)  # Other users must read it to probe it.
        self._new_directories = [path for path in self._path.parents[1:] if not os.path.lexists(path)]

    def __enter__(self) -> Self:
        try:
            self._acquire()
            self.check_directory(self._destination)
            self._check_ancestors()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        _remove_lock_files(self._path)
        for directory in self._new_directories:
            with suppress(OSError):
                directory.rmdir()

    def check_directory(self, directory: Path) -> None:
        """Raise UsageError if `directory` is the DST of a running job with other settings."""
        for lock_path in self._list_other_locks(directory):
            self._check_conflict(lock_path)

    def is_shared(self) -> bool:
        """Whether another job is running with the same DST."""
        lock_paths = self._list_other_locks(self._destination)
        return any(_is_held(lock_path, _PROBE_TIMEOUT_SECONDS) for lock_path in lock_paths)

    def _acquire(self) -> None:
        for attempt in range(1, _MAX_ACQUIRE_ATTEMPTS + 1):
            try:
                self._create_lock_directory()
                self._lock.acquire()
                write_file(self._path.with_suffix(".source"), os.fsencode(self._source))
                return
            except OSError as error:
                # An exiting job can remove the empty lock directory just after this one has found it.
                if (
                    not isinstance(error, FileNotFoundError | FileExistsError)
                    or attempt == _MAX_ACQUIRE_ATTEMPTS
                ):
                    # A finished job can be rerun on a read-only DST. Failed writes are reported later.
                    self._progress.warn(f"{self._destination} cannot be locked ({error.strerror}).")
                    return

    def _create_lock_directory(self) -> None:
        """It gets the mode of DST, so that every user who can write there can add and remove locks."""
        with suppress(OSError, NotImplementedError):
            self._path.parent.mkdir(parents=True)
            self._path.parent.chmod(stat.S_IMODE(self._destination.stat().st_mode), follow_symlinks=False)

    def _check_ancestors(self) -> None:
        """A job whose DST is an ancestor also writes here if its SRC has the matching subdirectory."""
        for ancestor in self._destination.parents:
            for lock_path in self._list_other_locks(ancestor):
                # Without this file the job has yet to scan its DST, and will find our lock there.
                with suppress(OSError):
                    source = Path(os.fsdecode(lock_path.with_suffix(".source").read_bytes()))
                    if (source / self._destination.relative_to(ancestor)).is_dir():
                        self._check_conflict(lock_path)

    def _check_conflict(self, lock_path: Path) -> None:
        if lock_path.name.startswith(self._settings_hash):
            _is_held(lock_path, timeout_seconds=0)  # Only to remove it if it is stale.
        elif _is_held(
            lock_path, _TIE_TIMEOUT_SECONDS if self._path.name < lock_path.name else _PROBE_TIMEOUT_SECONDS
        ):
            raise UsageError(
                f"A job with another model or other options is writing to {lock_path.parents[1]}. "
                f"Wait for it to finish, or choose another DST. If no job is running, delete {lock_path}."
            )

    def _list_other_locks(self, directory: Path) -> Iterator[Path]:
        lock_paths = (directory / LOCK_DIRECTORY_NAME).glob("*.lock")
        return (path for path in lock_paths if path.name != self._path.name)


def _is_held(lock_path: Path, timeout_seconds: float) -> bool:
    """Also removes the files of a lock that is not held, which a killed job has left."""
    try:
        with FileLock(lock_path, timeout=timeout_seconds):
            # While it is held, so that an owner who has created it but not yet locked it starts over.
            _remove_lock_files(lock_path)
    except Timeout:
        return True
    except PermissionError:
        return _is_held_by_other_user(lock_path, timeout_seconds)
    except OSError:  # The file is gone, or the file system has no locks.
        return False
    if os.name == "nt":  # An open file cannot be removed there.
        _remove_lock_files(lock_path)
    return False


def _is_held_by_other_user(lock_path: Path, timeout_seconds: float) -> bool:
    """`_is_held` for a lock file that cannot be opened for writing. An unreadable one counts as held."""
    for delay_seconds in (0, timeout_seconds):
        time.sleep(delay_seconds)
        try:
            with hold_flock(lock_path, is_probe=True):
                _remove_lock_files(lock_path)
        except (BlockingIOError, PermissionError):
            continue
        except OSError:  # The file is gone, or the file system has no locks.
            pass
        return False
    return True


def _remove_lock_files(lock_path: Path) -> None:
    for remove in (lock_path.with_suffix(".source").unlink, lock_path.unlink, lock_path.parent.rmdir):
        with suppress(OSError):
            remove()
