"""`compare_backends`, which is `cgx compare` and `cgx bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cyclegan_export.errors import UsageError
from cyclegan_export.images.depth import Range
from cyclegan_export.measure.bench import bench
from cyclegan_export.measure.compare import compare
from cyclegan_export.measure.rows import Findings
from cyclegan_export.measure.trial import set_up
from cyclegan_export.models.card import Direction
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.survey import survey
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.translate.options import Options


def compare_backends(
    source: str | Path | None = None,
    model: Model | str | Path | None = None,
    *,
    direction: Direction | None = None,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    device: str = "auto",
    size: Literal["auto", "native"] | int = "auto",
    value_range: Range | None = None,
    pictures: int = 8,
    bench_seconds: float | None = None,
    runs: str | Path | None = None,
    progress: Progress = SILENT,
) -> Findings:
    """Run pictures of `source`, or the bundled samples, through each backend, beside the reference.

    With `bench_seconds`, each backend is also timed for that long in processes of its own.
    """
    if isinstance(backends, str) or isinstance(precisions, str):
        raise UsageError("backends and precisions are lists, as in backends=['ort'].")
    if pictures < 1 or not (bench_seconds is None or bench_seconds > 0):
        raise UsageError("pictures and bench_seconds must be above 0.")
    reading = Options(device=device, size=size, value_range=value_range)
    survey(backends, device, precisions)  # Missing hardware stops the job before the cache is touched.
    trial = set_up(
        find_model(model, direction, runs=runs, progress=progress),
        None if source is None else Path(source),
        pictures,
        reading,
        backends,
        precisions,
        with_bf16=bench_seconds is not None,
        progress=progress,
    )
    for line in (str(trial), *trial.remarks()):
        progress.note(line)
    return compare(trial, progress) if bench_seconds is None else bench(trial, bench_seconds, progress)
