"""Where exports go, and which files there are ours to replace.

Each export has a record, `<stem>.json`, with the hash of every file that was written for it.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

import cyclegan_export
from cyclegan_export.errors import ModelError, UsageError
from cyclegan_export.export.engine_file import engine_facts, facts_path
from cyclegan_export.files import PARTIAL_GLOB, atomic, check_output_path, digest, hold_flock
from cyclegan_export.prepare.find import BUNDLED
from cyclegan_export.prepare.model import Model

RECORD_KEY, FORMAT_VERSION = "cgx_export", 1
PENDING_KEY = "pending_sha256"
WINDOWS_LOCK_NAME = ".cgx-export.lock"
EXPORT_PARTIAL_GLOB = PARTIAL_GLOB.replace("*", "export-*")
SUFFIXES = (".onnx", ".trtexec.sh", ".probe-input.raw", ".probe-output.raw")


def choose_folder(model: Model, asked: Path | None) -> Path:
    """`<run>/export`; for a model that is no run, `export/<its name>` in the current folder."""
    name = BUNDLED if model.name == BUNDLED else model.source.stem
    folder = asked or (model.run / "export" if model.run else Path("export", name))
    if folder.resolve().is_relative_to(Path(cyclegan_export.__file__).parent.resolve()):
        raise UsageError(f"{folder} is inside cgx's own package. Name another folder with -o.")
    if any(place.exists() and not place.is_dir() for place in (folder, *folder.parents)):
        raise UsageError(f"{folder} cannot be a folder, since a file is in its way. Name another with -o.")
    return folder


def refuse_foreign_files(folder: Path, stem: str, engine: Path | None) -> None:
    record = _read_record(record_path := folder / f"{stem}.json")
    check = partial(
        check_output_path,
        conflict="was not written by cgx export, or has been changed since, and is left alone",
        advice="Move it away, or name another folder with -o.",
    )

    def has_recorded_hash(file: Path) -> bool:
        return digest(file) in (record.get("files", {}).get(file.name), *record.get(PENDING_KEY, ()))

    check(record_path, lambda _: bool(record))
    for suffix in SUFFIXES:
        check(folder / f"{stem}{suffix}", has_recorded_hash)
    if engine:  # Not by its hash, or a damaged engine could not be rebuilt.
        for path in engine, facts_path(engine):
            check(path, lambda _: _source_of(engine) is not None)


def write_export(folder: Path, stem: str, contents: Mapping[str, bytes], facts: Mapping[str, object]) -> None:
    """Write `contents`, by suffix, and their record.

    An interim record accepts the old and the new hashes, so a kill at any point leaves no file unrecorded.
    """
    files = {folder / f"{stem}{suffix}": contents[suffix] for suffix in SUFFIXES}
    hashes = {path.name: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    record: dict[str, Any] = {RECORD_KEY: FORMAT_VERSION, **facts, "files": hashes}
    record_path = folder / f"{stem}.json"
    with _lock_directory(folder):
        previous = _read_record(record_path) or record
        interim = previous | {PENDING_KEY: [*previous.get(PENDING_KEY, ()), *hashes.values()]}
        first, last = ((json.dumps(each, indent=2) + "\n").encode() for each in (interim, record))
        _replace_in_order([(record_path, first), *files.items(), (record_path, last)])


def write_engine(engine: Path, content: bytes, metadata: str) -> None:
    """Write an engine after its metadata, which is what marks it as an output of cgx."""
    with _lock_directory(engine.parent):
        _replace_in_order([(facts_path(engine), metadata.encode()), (engine, content)])


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other exports, and delete the temporary files of any that was killed."""
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # If the file system has no locks, export anyway, and keep temporary files that may be in use.
        with suppress(OSError):
            # Locking the directory itself leaves no file behind for another user to be denied.
            lock = FileLock(directory / WINDOWS_LOCK_NAME) if os.name == "nt" else hold_flock(directory)
            stack.enter_context(lock)
            for leftover in directory.glob(EXPORT_PARTIAL_GLOB):
                with suppress(PermissionError):  # Another user's, in a sticky directory.
                    leftover.unlink()
        yield


def _replace_in_order(files: Sequence[tuple[Path, bytes]]) -> None:
    """No file is renamed until all are written, so a full disk leaves the earlier ones whole."""
    with ExitStack() as stack:
        for path, content in reversed(files):  # The stack unwinds, and so renames, in reverse.
            temporary = stack.enter_context(atomic(path, durable=True, partial_glob=EXPORT_PARTIAL_GLOB))
            temporary.write_bytes(content)


def of_other_weights(folder: Path, direction: str, model: Model) -> list[Path]:
    """The ONNX files of this direction that were exported from something else than `model`."""
    records = {path.with_suffix(".onnx"): _read_record(path) for path in folder.glob(f"{direction}.*json")}
    others = (graph for graph, record in records.items() if record and record.get("model") != model.digest)
    return sorted(graph for graph in others if graph.is_file() and not graph.samefile(model.source))


def outdated_engines(graph: Path) -> Iterator[Path]:
    """The engines that were built from an earlier file of this name."""
    content = digest(graph)
    for engine in sorted(graph.parent.glob(f"{graph.stem}.*engine")):
        source = _source_of(engine)
        if source and source[0] == graph.name and source[1] != content:
            yield engine


def _source_of(engine: Path) -> tuple[str, str] | None:
    with suppress(ModelError):
        facts = engine_facts(engine)
        return facts.onnx, facts.onnx_sha256
    return None


def _read_record(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and RECORD_KEY in record:
            return record
    return {}
