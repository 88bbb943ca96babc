"""Atomic writes, the check that protects existing files from them, file locks, and content hashes."""

import errno
import hashlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from cyclegan_export.errors import UsageError

PARTIAL_GLOB = ".cgx-*.partial"


def check_output_path(
    path: Path, is_replaceable: Callable[[Path], bool], *, conflict: str, advice: str, in_place: bool = False
) -> None:
    """Raise UsageError unless `path` can be written without destroying anything. Nothing is created.

    An existing file must satisfy `is_replaceable`, or the message is `path`, `conflict` and `advice`.
    `in_place` is for a file that is opened rather than renamed over, which may also be a device or a pipe.
    """
    try:
        if in_place and path.exists():
            is_allowed = not path.is_file() or is_replaceable(path)
            is_writable = os.access(path, os.W_OK)
        else:
            is_allowed = is_replaceable(path) if path.is_file() else in_place or not os.path.lexists(path)
            ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
            is_writable = ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). {advice}") from error
    if not is_allowed:
        raise UsageError(f"{path} {conflict}. {advice}")
    if not is_writable:
        raise UsageError(f"{path} cannot be written. {advice}")


def matches_signature(path: Path, signature: bytes) -> bool:
    """Return whether the file starts with `signature`, or ends within it, as an empty file does."""
    with path.open("rb") as file:
        return signature.startswith(file.read(len(signature)))


@contextmanager
def atomic(path: Path, *, durable: bool = False, partial_glob: str = PARTIAL_GLOB) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has succeeded.

    `durable` waits for the disk first, so that the file also outlives a power cut.
    The temporary name matches `partial_glob`, by which a writer can find what a killed process left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(path, partial_glob) as partial:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())


def write_file(path: Path, data: bytes) -> None:
    """Write atomically in the fewest system calls: each hands the GIL over, and a GPU job feels that."""
    with _replacing(path) as partial:
        try:
            file = partial.open("wb", buffering=0)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = partial.open("wb", buffering=0)
        with file:
            left = memoryview(data)
            while left:
                left = left[file.write(left) :]


@contextmanager
def _replacing(path: Path, partial_glob: str = PARTIAL_GLOB) -> Iterator[Path]:
    # Not derived from the final name, which may already be as long as a name can be.
    partial = path.with_name(partial_glob.replace("*", secrets.token_hex(8)))
    try:
        yield partial
        os.replace(partial, path)  # noqa: PTH105 (Path.replace builds one more Path)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error  # The name that the user knows.
        raise


if sys.platform != "win32":
    import fcntl

    @contextmanager
    def hold_flock(path: Path, *, is_probe: bool = False) -> Iterator[None]:
        """Lock an existing file or directory. Unlike filelock, this needs no write permission.

        A probe takes a shared lock, and raises BlockingIOError instead of waiting.
        """
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB if is_probe else fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

else:

    def hold_flock(path: Path, *, is_probe: bool = False) -> AbstractContextManager[None]:
        raise PermissionError(errno.EACCES, "flock is unavailable on Windows", str(path))


def make_writable_folder(folder: Path) -> bool:
    """Create the folder if need be, and tell whether files can be put in it."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)


def expand_home(path: str) -> Path:
    """Unlike `Path.expanduser`, which raises, it leaves a `~name` that is nobody's as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def digest(path: Path) -> str:
    """The SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
