"""Finds the pictures under a folder."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cyclegan_export.errors import UsageError
from cyclegan_export.images.formats import SUFFIXES

MAX_DEPTH = 500
"""`Path.mkdir` recurses once per level, and Python's default recursion limit is 1,000."""

# Hidden where they were made, and full of thumbnails or deleted pictures, or closed to us.
_SYSTEM_FOLDERS = frozenset(
    ("$recycle.bin", "system volume information", "__macosx", "@eadir", "#recycle", "lost+found")
)


@dataclass
class Folder:
    """What one folder holds, apart from the folders in it."""

    path: Path
    relative_path: str = ""
    """From the root of the listing, with a trailing slash unless it is empty."""
    pictures: list[str] = field(default_factory=list)
    passed_over: int = 0
    """Hidden entries, links that loop, and files that are not pictures."""
    excluded: int = 0
    error: str | None = None
    """Why the folder could not be listed."""


def list_pictures(root: Path, *, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> Iterator[Path]:
    """The picture `root`, or every picture under it, lazily and in a repeatable order."""
    for folder in list_folders(root, include=include, exclude=exclude):
        if folder.error:
            raise UsageError(f"{folder.path} cannot be listed: {folder.error}.")
        yield from (folder.path / name for name in folder.pictures)


def list_folders(
    root: Path, *, include: Sequence[str] = (), exclude: Sequence[str] = (), avoid: Path | None = None
) -> Iterator[Folder]:
    """`root` and each folder under it, but for `avoid` and what that holds."""
    if not root.exists():
        raise UsageError(f"There is no file or folder {root}.")
    included, excluded = _matcher(include, if_none=True), _matcher(exclude, if_none=False)
    if not root.is_dir():
        wanted = included(root.name) and not excluded(root.name)
        yield Folder(root.parent, pictures=[root.name] if wanted else [], excluded=int(not wanted))
        return
    # Real paths are strings that end in a separator, since comparing Paths takes time quadratic in the depth.
    avoided = avoid and _resolve_directory(avoid)
    # The last item has the real path of each directory whose link led here.
    stack: list[tuple[Path, str, str, tuple[str, ...]]] = [(root, "", _resolve_directory(root), ())]
    while stack:
        path, prefix, real_path, link_parents = stack.pop()
        folder, children = Folder(path, prefix), []
        if prefix.count("/") > MAX_DEPTH:
            folder.error = f"it is nested more than {MAX_DEPTH} levels deep"
            yield folder
            continue
        try:
            with os.scandir(path) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError as error:
            entries, folder.error = [], error.strerror
        for entry in entries:
            kind = _kind(entry)
            if kind == "folder":
                target, parents = f"{real_path}{os.path.normcase(entry.name)}{os.sep}", link_parents
                if entry.is_symlink() or entry.is_junction():
                    target, parents = _resolve_directory(entry.path), (*link_parents, real_path)
                    is_loop = any(parent.startswith(target) for parent in parents)
                    if is_loop or (avoided and target != avoided and target.startswith(avoided)):
                        folder.passed_over += 1
                        continue
                if target != avoided:
                    children.append((Path(entry.path), f"{prefix}{entry.name}/", target, parents))
            elif kind == "other":
                folder.passed_over += 1
            elif included(prefix + entry.name) and not excluded(prefix + entry.name):
                folder.pictures.append(entry.name)
            else:
                folder.excluded += 1
        yield folder
        stack.extend(reversed(children))


def _resolve_directory(path: Path | str) -> str:
    return os.path.normcase(os.path.realpath(path)).rstrip(os.sep) + os.sep


def _kind(entry: os.DirEntry[str]) -> str:
    if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FOLDERS:
        return "other"
    named_as_picture = entry.name[entry.name.rfind(".") :].lower() in SUFFIXES
    try:
        if entry.is_dir():
            return "folder"
        if not entry.is_file():
            entry.stat()
            return "other"  # A pipe or a device, on which a read could wait for ever.
    except OSError:
        pass  # A broken link: reading it will name the cause.
    return "picture" if named_as_picture else "other"


def _matcher(globs: Sequence[str], *, if_none: bool) -> Callable[[str], bool]:
    """Whether a relative path, or a folder on it, matches a glob at any depth and in any case."""
    if not globs:
        return lambda _: if_none
    from pathspec import GitIgnoreSpec

    lines = [glob if glob.startswith("/") else f"**/{glob.removeprefix('./')}" for glob in globs]
    try:
        spec = GitIgnoreSpec.from_lines(line.lower() for line in lines)
    except ValueError as error:
        raise UsageError(f"A glob cannot be read: {error}") from error
    return lambda path: spec.match_file(path.lower())
