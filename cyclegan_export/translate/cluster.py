"""Deals a job's files out as Ray tasks. Ray places and retries them, and each runs the local pipeline."""

import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import ray
from ray import exceptions

import cyclegan_export
from cyclegan_export.errors import CgxError, UnavailableError
from cyclegan_export.files import PARTIAL_GLOB
from cyclegan_export.images.pixel_limit import default_max_pixels
from cyclegan_export.prepare.model import Model
from cyclegan_export.progress import Progress
from cyclegan_export.translate.cluster_task import Order, Report, translate_share
from cyclegan_export.translate.options import Options
from cyclegan_export.translate.outcomes import InUse, Outcome
from cyclegan_export.translate.sources import Source

FILES_A_TASK_ON_A_CORE = 32
FILES_A_TASK_ON_A_GPU = 2048
LEAST_FILES_A_TASK = 8
TASKS_A_WORKER = 4
"""Sent ahead, so that no worker waits for the driver."""
RETRIES = 3
SECONDS_BETWEEN_LOOKS = 0.1
DEATHS = (
    exceptions.WorkerCrashedError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
)


class Cluster:
    """Stands where a `Worker` does, in a process that is connected to Ray."""

    def __init__(
        self,
        source: Path,
        destination: Path,
        model: Model,
        options: Options,
        files_left: Callable[[], int],
        progress: Progress,
    ) -> None:
        self._destination, self._progress = destination, progress
        self._gpus, cores = _what_a_worker_takes(model, options)
        if not ray.cluster_resources().get("CPU"):
            progress.warn("No machine of the cluster offers a CPU. Waiting for one that does.")
        device = ("auto" if options.device == "auto" else "cuda") if self._gpus else "cpu"
        self._order = Order(
            replace(model, source=model.source.absolute(), path=model.path.absolute()),
            ray.put(model.path.read_bytes()),
            replace(options, device=device, max_pixels=options.max_pixels or default_max_pixels()),
            source,
            working_folder=None if source.is_absolute() and destination.is_absolute() else Path.cwd(),
            files_a_worker=math.ceil(files_left() / self._workers()),
            cores_a_worker=cores,
            began=time.time(),
            version=cyclegan_export.__version__,
        )
        most = FILES_A_TASK_ON_A_GPU if self._gpus else FILES_A_TASK_ON_A_CORE
        self._files_a_task = min(most, max(LEAST_FILES_A_TASK, self._order.files_a_worker // TASKS_A_WORKER))
        # max_calls=0: Ray would otherwise end a GPU's process, and its model, after each task.
        self._task = ray.remote(num_cpus=cores, num_gpus=self._gpus, max_calls=0, max_retries=RETRIES)(
            translate_share
        )
        self._marker: Path | None = None
        self._again: deque[list[Source]] = deque()
        self._warned: set[str] = set()

    def run(
        self, sources: Iterable[Source], on_ready: Callable[[InUse], None], record: Callable[[Outcome], None]
    ) -> None:
        try:
            error = self._deal(iter(sources), on_ready, record)
        finally:
            if self._marker:
                self._marker.unlink(missing_ok=True)
        if error:
            raise error

    def _deal(
        self, unsent: Iterator[Source], on_ready: Callable[[InUse], None], record: Callable[[Outcome], None]
    ) -> CgxError | OSError | None:
        """After an error, the tasks under way are still heard out, so that the books are right."""
        running: dict[ray.ObjectRef[Report], list[Source]] = {}
        error: CgxError | OSError | None = None
        while True:
            room = 0 if error else TASKS_A_WORKER * self._workers()
            while len(running) < room and (share := self._next_share(unsent)):
                running[self._task.remote(self._order, share, self._marker)] = share
            if not running:
                return error
            for task in ray.wait(list(running), num_returns=len(running), timeout=SECONDS_BETWEEN_LOOKS)[0]:
                report = self._report_of(task, running.pop(task))
                if report.in_use and not (self._marker or error):
                    on_ready(report.in_use)
                    self._marker = self._destination / PARTIAL_GLOB.replace("*", secrets.token_hex(8))
                    self._marker.touch()
                for outcome in report.outcomes:
                    record(outcome)
                error = error or report.error

    def _workers(self) -> int:
        """As of now, since a cluster can grow and shrink."""
        return max(1, int(ray.cluster_resources().get("GPU" if self._gpus else "CPU", 0)))

    def _next_share(self, unsent: Iterator[Source]) -> list[Source]:
        return self._again.popleft() if self._again else list(islice(unsent, self._files_a_task))

    def _report_of(self, task: "ray.ObjectRef[Report]", share: list[Source]) -> Report:
        try:
            report = ray.get(task)
        except DEATHS as death:
            if len(share) > 1:  # One picture may be to blame, and must not take the others with it.
                self._again += ([source] for source in share)
                return Report()
            reason = f"its worker died each time ({type(death).__name__}); a lower --max-memory may help"
            return Report([Outcome(share[0].path).failed(reason)])
        except exceptions.RayError as error:
            raise UnavailableError(
                f"Ray could not run the job: {str(error).strip().splitlines()[-1].rstrip('.')}. "
                "Check that the cluster is up, and that every machine has this version of cgx."
            ) from error
        if report.put_off:
            self._again.append(share)
        for message in set(report.warnings) - self._warned:
            self._progress.warn(message)
        self._warned.update(report.warnings)
        return report


def _what_a_worker_takes(model: Model, options: Options) -> tuple[int, int]:
    """Its GPUs and its cores: one core, or one GPU and an even share of that machine's cores."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    machines = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("GPU")]
    needs_gpu = options.device.startswith("cuda") or options.backend == "trt" or model.kind == "engine"
    if needs_gpu and not machines:
        raise UnavailableError("The cluster has no GPU. Add a machine that has one, or run on --device cpu.")
    if not needs_gpu and (not machines or options.device == "cpu" or options.backend == "openvino"):
        return 0, 1
    return 1, max(1, int(min(machine.get("CPU", 0) // machine["GPU"] for machine in machines)))
