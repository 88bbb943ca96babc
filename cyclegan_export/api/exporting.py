"""`export_model`, which is `cgx export`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from cyclegan_export.errors import UnavailableError, UsageError
from cyclegan_export.export.profile import Io, Profile
from cyclegan_export.export.variant import Variant
from cyclegan_export.models.card import Direction
from cyclegan_export.prepare.find import find_directions, find_model, list_runs, runs_folder
from cyclegan_export.prepare.model import Model
from cyclegan_export.progress import SILENT, Progress

if TYPE_CHECKING:
    from cyclegan_export.prepare.engines import Builder
    from cyclegan_export.prepare.exports import Exported


def export_model(
    model: Model | str | Path | None = None,
    output: str | Path | None = None,
    *,
    direction: Direction | None = None,
    fp16: bool = False,
    io: Io = "uint8",
    shape: str | None = None,
    engine: bool | None = None,
    target: str | None = None,
    runs: str | Path | None = None,
    progress: Progress = SILENT,
) -> list[Exported]:
    """Write checked ONNX files, and TensorRT engines, into the folder `output`.

    A file that fails its build or its check is not written, and its entry has a `failure`.
    """
    variant = Variant("fp16" if fp16 else "fp32", io, None if shape is None else Profile.parse(shape))
    if model is None and not list_runs(runs_folder(runs)):
        raise UsageError(
            f"There is no run in {runs_folder(runs)} to export. Name a model, as in `cgx export bundled` "
            "or `cgx export path/to/weights.pth`, or make one with `cgx train`."
        )
    # First, because finding a model already writes to the cache.
    builder, why_no_engine = _choose_builder(engine, target)
    if direction:
        models = {direction: find_model(model, direction, runs=runs, progress=progress)}
    else:
        models = find_directions(model, runs=runs, progress=progress)
    name, size = next(iter(models.values())).name, variant.shape or "any size"
    runtimes = f"ONNX and {builder}" if builder else "ONNX"
    progress.note(f"Model {name} ({', '.join(models)}) to {runtimes}, {variant.precision}, {io} io, {size}.")

    from cyclegan_export.prepare.exports import export_models

    results = export_models(models, variant, None if output is None else Path(output), builder, progress)
    if fp16 and not (builder and builder.gpu):
        progress.note(
            "The CPU check covers the fp16 weights, not fp16 arithmetic: translate checks that on the GPU."
        )
    if fp16 and why_no_engine:
        progress.note(f"No engine was built. {why_no_engine}")
    return results


def _choose_builder(engine: bool | None, target: str | None) -> tuple[Builder | None, str | None]:
    """What builds the engines; or, where they are not insisted on, why nothing does."""
    if engine is False:
        if target is not None:
            raise UsageError("--target builds an engine. Leave out either it or --no-engine.")
        return None, None
    from cyclegan_export.prepare.engines import Builder

    if target is not None:
        found = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(target), re.IGNORECASE)
        if not found:
            raise UsageError(f"--target {target} is no compute capability. Give one such as 89 or 8.9.")
        return Builder.for_target(".".join(found.groups())), None
    try:
        return Builder.here(), None
    except UnavailableError as error:
        if engine:
            raise
        return None, str(error)
