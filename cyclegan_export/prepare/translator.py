"""From a Model to a backend that is open, checked and fitted to the job."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cyclegan_export.backends import Backend, BackendName, Precision
from cyclegan_export.errors import CheckError, DeviceMemoryError, ModelError
from cyclegan_export.export import NormForm
from cyclegan_export.images import Pixels
from cyclegan_export.machine import cores
from cyclegan_export.prepare.allowance import allowance_for
from cyclegan_export.prepare.auto_precision import AutoPrecisionBackend
from cyclegan_export.prepare.bounded import Bounded
from cyclegan_export.prepare.graphs import compiled_graph, half_graph, portable_graph, tuned_graph
from cyclegan_export.prepare.hardware import device_name
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.parity import check_once, load_reference
from cyclegan_export.prepare.plan import Job, Plan, Tuning, plan_job
from cyclegan_export.prepare.target import Target, choose_target
from cyclegan_export.progress import SILENT, Progress

if TYPE_CHECKING:
    from cyclegan_export.pieces.sweep import Pieces


@dataclass
class Translator:
    """A checked Backend that takes a batch of any length."""

    runner: Backend
    backend: BackendName
    device: str
    precision: Precision
    plan: Plan
    release: Callable[[], None] = lambda: None
    """Gives back the memory that idle lanes keep."""
    stop: Callable[[], None] = lambda: None
    """Makes the calls that are under way in pieces raise PictureError."""
    _most_pixels: float = field(default=float("inf"), init=False)
    """The size of a batch, since a larger one did not fit."""

    @property
    def lanes(self) -> int:
        """How many calls to keep going at once."""
        return self.plan.lanes

    def batch_size(self, height: int, width: int) -> int:
        return self._halved_to_fit(self.plan.batch_size(height, width), height * width)

    def __call__(self, pixels: Pixels) -> Pixels:
        count, height, width, _ = pixels.shape
        size = self._halved_to_fit(count, height * width)
        if size < count:
            return np.concatenate([self(pixels[start : start + size]) for start in range(0, count, size)])
        try:
            return self.runner(pixels)
        except DeviceMemoryError:
            if count == 1:
                raise
            self._most_pixels = min(self._most_pixels, (count + 1) // 2 * height * width)
        # Outside the handler, whose traceback holds on to the failed batch's memory.
        return self(pixels)

    def _halved_to_fit(self, count: int, area: int) -> int:
        while count > 1 and count * area > self._most_pixels:
            count = (count + 1) // 2
        return count


def open_translator(
    model: Model,
    *,
    backend: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    job: Job = Job(),  # noqa: B008 (frozen)
    max_memory: int | None = None,
    progress: Progress = SILENT,
) -> Translator:
    """`max_memory` is in bytes, for the whole process; None is a safe share of what there is."""
    target = choose_target(backend, device, precision, model, progress)
    allowance = allowance_for(model, target, job, max_memory)
    allowance.require_for_model(job.pixels)
    tiling_target = (
        replace(target, backend="ort") if (backend, target.backend) == ("auto", "openvino") else target
    )
    plan = plan_job(job, allowance.spec, target.backend, target.device, cores())
    if plan.tuning and precision == "bf16":  # Larger tiles round too coarsely, and strided ones lose.
        plan = replace(plan, tuning=Tuning(precision="bf16"))
    if target.device == "cpu":
        plan = allowance.fit(plan, job, target.backend, cores())

    def open_pieces() -> "Pieces":
        from cyclegan_export.prepare import pieced  # Most jobs have no use for it.

        return pieced.open_pieces(model, tiling_target, progress)

    def open_in(precision: Precision) -> Translator:
        whole = partial(_open_checked, model, target, precision, plan, progress)
        if precision == "fp16" and "fp32" in target.precisions:
            whole = partial(_open_auto_precision, model, target, plan, progress)
        runner = Bounded(whole, open_pieces, allowance, target, plan, progress)
        runner.prepare(job.pixels)
        return Translator(runner, target.backend, target.device, precision, plan, runner.release, runner.stop)

    *preferred, last = target.precisions
    for choice in preferred:
        try:
            return open_in(choice)
        except CheckError as error:
            progress.warn(f"{error} Using {last} instead.")
    return open_in(last)


def _open_auto_precision(
    model: Model, target: Target, plan: Plan, progress: Progress, has_long_side: bool
) -> Backend:
    def open_fp32() -> Backend:
        progress.note("Images with too little detail for fp16 are translated in fp32.")
        return _open_checked(model, target, "fp32", plan, progress, has_long_side)

    return AutoPrecisionBackend(
        _open_checked(model, target, "fp16", plan, progress, has_long_side), open_fp32
    )


def _open_checked(
    model: Model, target: Target, precision: Precision, plan: Plan, progress: Progress, has_long_side: bool
) -> Backend:
    device = target.device

    def checked(runner: Backend, file: Path, *variant: object) -> Backend:
        # A cache entry's name holds a checksum of its content.
        check_once(runner, model, precision, device, file.name, target.backend, device_name(device), *variant)
        return runner

    def open_graph(graph: Path) -> Backend:
        if target.backend == "openvino":
            from cyclegan_export.backends.openvino_backend import OpenvinoBackend

            if plan.keeps_compiled:
                with suppress(OSError, DeviceMemoryError):  # It only saves time.
                    graph = compiled_graph(graph, precision)
            return checked(OpenvinoBackend(graph, precision, plan.lanes, plan.threads), graph)
        from cyclegan_export.backends.ort_backend import OrtBackend

        return checked(OrtBackend(graph, device, plan.threads), graph)

    if target.backend == "trt":
        from cyclegan_export.prepare.engines import open_trt

        return open_trt(model, device, precision, progress)
    if target.backend == "torch" and device.startswith("cuda"):
        from cyclegan_export.backends.cuda.fallback import FallbackBackend
        from cyclegan_export.backends.devices import can_compile, resolve_device
        from cyclegan_export.backends.torch_backend import open_torch

        def open_cuda(optimized: bool) -> Backend:
            runner = open_torch(model.path, device, precision, optimized)
            return checked(runner, model.path, optimized, can_compile(resolve_device(device)))

        return FallbackBackend(open_cuda, progress)
    if target.backend == "torch":
        from cyclegan_export.backends.torch_backend import open_torch
        from cyclegan_export.prepare.torch_lanes import on_own_threads

        runner = checked(open_torch(model.path, device, precision), model.path)
        return on_own_threads(runner, plan.lanes, plan.threads) if device == "cpu" else runner
    if precision == "fp16" and device != "cpu":
        return open_graph(half_graph(model, progress))
    norm_form: NormForm = "branches" if (target.backend, device) == ("ort", "cpu") else "rows"
    tunings = [plan.tuning, None] if plan.tuning and precision != "fp16" else [None]
    if has_long_side:
        norm_form, tunings = "chunks", [None]
    for tuning in tunings:
        try:
            return open_graph(tuned_graph(model, tuning, progress, norm_form=norm_form))
        except (CheckError, ModelError) as error:
            # If either of these raises, the model is at fault and not the rewrite.
            portable_graph(model, progress)
            load_reference(model, device)
            fallback = "one with its original convolutions, which is slower"
            if tuning is None:
                fallback = "the portable one, whose norms are less accurate on large low-contrast images"
            progress.warn(f"The tuned graph is not used: {error} Trying {fallback}.")
    return open_graph(portable_graph(model, progress))
