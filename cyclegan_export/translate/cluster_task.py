"""What a Ray worker does with a share of a job's files."""

import os
import socket
import time
from contextlib import chdir, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import ray

import cyclegan_export
from cyclegan_export.errors import CgxError, UnavailableError, UsageError
from cyclegan_export.machine import limit_cores
from cyclegan_export.prepare.cache import cached
from cyclegan_export.prepare.model import Model
from cyclegan_export.progress import Progress
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.options import Options
from cyclegan_export.translate.outcomes import InUse, Outcome
from cyclegan_export.translate.sources import Source
from cyclegan_export.translate.worker import Worker

SECONDS_TO_APPEAR = 60
"""For so long, NFS may remember that a new DST was not there."""


@dataclass(frozen=True)
class Order:
    """What all tasks of a job have in common."""

    model: Model = field(compare=False)
    model_bytes: "ray.ObjectRef[bytes]"
    """For a machine that does not share the cache that `model` lies in."""
    options: Options = field(compare=False)
    source: Path
    working_folder: Path | None
    """Where SRC or DST is relative."""
    files_a_worker: int
    cores_a_worker: int
    began: float
    version: str


@dataclass
class Report:
    outcomes: list[Outcome] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    in_use: InUse | None = None
    put_off: bool = False
    """Whether there was work, and no leave to write yet."""
    error: CgxError | OSError | None = None
    """What ends the job."""


class _PutOffError(Exception):
    pass


class _Warnings(Progress):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


def translate_share(order: Order, share: list[Source], marker: Path | None) -> Report:
    """`marker` is a file that the driver has put in DST. Without one, nothing is written."""
    report = Report()

    def on_ready(in_use: InUse) -> None:
        report.in_use = in_use
        if marker is None:
            raise _PutOffError
        _require_shared(marker, "DST", SECONDS_TO_APPEAR)

    try:
        if order.working_folder:
            _require_shared(order.working_folder, "The current folder")
        with chdir(order.working_folder) if order.working_folder else nullcontext():
            _require_shared(order.source, "SRC")
            worker, warnings = _worker_for(order)
            report.warnings = warnings.messages
            worker.steps.own_period = order.began, time.time()
            worker.run(share, on_ready, report.outcomes.append)
    except _PutOffError:
        return replace(report, outcomes=[], put_off=True)
    except (CgxError, OSError) as error:
        _worker_for.cache_clear()  # The pipeline has stopped its model.
        report.error = error
    return report


@lru_cache(maxsize=1)
def _worker_for(order: Order) -> tuple[Worker, _Warnings]:
    """Ray keeps a process from one task to the next, and this keeps the model in it."""

    def fetch(copy: Path) -> None:
        copy.write_bytes(ray.get(order.model_bytes))

    if order.version != cyclegan_export.__version__:
        raise UnavailableError(
            f"{socket.gethostname()} has cgx {cyclegan_export.__version__}. "
            f"Install {order.version} on every machine of the cluster."
        )
    model, warnings = order.model, _Warnings()
    if not os.access(model.path, os.R_OK):
        model = replace(model, path=cached(["sent", model.digest], model.path.suffix, fetch))
    limit_cores(order.cores_a_worker)
    return Worker(Conversion(model, order.options), lambda: order.files_a_worker, warnings), warnings


def _require_shared(path: Path, name: str, patience_seconds: int = 0) -> None:
    for _ in range(patience_seconds):
        if path.exists():
            return
        time.sleep(1)
    if not path.exists():
        raise UsageError(
            f"{name} is not shared with {socket.gethostname()}, which cannot find {path}. "
            "Use a file system that every machine of the cluster has at the same path."
        )
