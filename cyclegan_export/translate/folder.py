"""Translates a picture or a folder into a folder."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from cyclegan_export.errors import UnavailableError, UsageError
from cyclegan_export.models.card import Direction
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.model import Model
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.translate.codec_pool import CodecPool, count_codec_processes
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.destination import DiskError, check_places, survey
from cyclegan_export.translate.lock import DestinationLock
from cyclegan_export.translate.manifest import Manifest
from cyclegan_export.translate.options import Options
from cyclegan_export.translate.outcomes import InUse, Summary
from cyclegan_export.translate.record import Record
from cyclegan_export.translate.sources import Sources
from cyclegan_export.translate.worker import Worker


def translate_folder(
    source: str | Path,
    destination: str | Path,
    model: Model | str | Path | None = None,
    options: Options = Options(),  # noqa: B008 (frozen)
    *,
    direction: Direction | None = None,
    manifest: str | Path | None = None,
    runs: str | Path | None = None,
    on_start: Callable[[Summary], None] = lambda _: None,
    progress: Progress = SILENT,
) -> Summary:
    """Translate what is not done yet. The backend is opened only if there is any, and before the first write.

    `on_start` is called once, when the summary says which backend is in use or that none is needed.
    """
    began = time.monotonic()
    options.require_hardware()  # First, because finding a model already writes to the cache.
    if "" in (source, destination):
        raise UsageError("SRC or DST is empty. For the current folder, give a dot.")
    source, destination = Path(source), Path(destination)
    model = find_model(model, direction, runs=runs, progress=progress)
    conversion = Conversion(model, options)
    check_places(source, destination)
    lines = Manifest(Path(manifest) if manifest else None, model.source, overwrite=options.overwrite)
    settings = options.settings_for(model)
    sources = Sources(source, destination, options)
    summary = Summary(model.name, model.direction, settings["size"])
    record = Record(summary, sources, lines, on_start, progress)

    def start(in_use: InUse) -> None:
        record.start(in_use)
        destination.mkdir(parents=True, exist_ok=True)

    # The lock precedes the scan, or another job could write between the two.
    with closing(lines), DestinationLock(source, destination, settings, progress) as lock, sources:
        earlier = survey(source, destination, None if options.overwrite else settings)
        for directory in earlier.locked_directories:
            lock.check_directory(directory)
        if earlier.stranger:
            progress.warn(
                f"DST also holds outputs of another model or other options, such as {earlier.stranger}."
            )
        files_left = partial(sources.left_after, earlier.done)
        try:
            if options.cluster is None:
                worker = Worker(conversion, files_left, progress)
                process_count = count_codec_processes(worker)
                runner = CodecPool(worker, conversion, process_count) if process_count else worker
                runner.run(sources, start, record.add)
            else:
                from cyclegan_export.translate.cluster import Cluster
                from cyclegan_export.translate.ray_session import connected

                with connected(options.cluster, progress):
                    cluster = Cluster(source, destination, model, options, files_left, progress)
                    cluster.run(sources, start, record.add)
        except DiskError as error:
            summary.stopped = str(error)
        except (UsageError, UnavailableError) as error:
            if not (summary.translated or summary.flat):  # These say that nothing was written.
                raise
            summary.stopped = str(error)
        if not (summary.done or summary.stopped):
            raise UsageError(_why_empty(source, sources))
        if summary.backend is None:
            record.start(None)
        # A cluster's workers can be killed during this job too.
        partials = (earlier if options.cluster is None else survey(source, destination, None)).partials
        if partials and not lock.is_shared():  # Otherwise they may still be in use.
            for path in partials:
                path.unlink(missing_ok=True)
    summary.passed_over, summary.excluded = sources.passed_over, sources.excluded
    summary.seconds = round(time.monotonic() - began, 3)
    return summary


def _why_empty(source: Path, sources: Sources) -> str:
    if sources.excluded:
        return f"--include and --exclude leave none of the pictures in {source} ({sources.excluded:,})."
    return (
        f"There are no pictures in {source}. "
        "cgx looks for JPEG, PNG, WebP, TIFF, BMP, GIF, PNM, AVIF and HEIC files by their suffixes."
    )
