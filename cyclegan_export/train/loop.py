"""The training loop."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from pathlib import Path
from statistics import fmean

import torch
from torch._dynamo.exc import TorchDynamoException

from cyclegan_export.backends.devices import is_out_of_memory, resolve_device, working_on
from cyclegan_export.errors import CgxError, CheckError, UnavailableError, UsageError
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.train import ranks as processes
from cyclegan_export.train.keeper import Keeper
from cyclegan_export.train.plan import Plan, make_plan
from cyclegan_export.train.request import Request
from cyclegan_export.train.run import Run

MOST_SECONDS_UNSAVED = 600
LEAST_SECONDS_UNSAVED = 30
MOST_STEPS_A_ROW = 50
WARMUP_STEPS = 5
TIMED_STEPS = 10


@dataclass(frozen=True)
class Outcome:
    run: Path
    step: int
    steps: int
    seconds: float

    @property
    def finished(self) -> bool:
        return self.step == self.steps


def train(
    request: Request,
    *,
    stop: threading.Event | None = None,
    under_way: Callable[[], object] = lambda: None,
    progress: Progress = SILENT,
) -> Outcome:
    """Start or resume a run, and train until it is finished, its minutes are up or `stop` is set.

    `under_way` is called after the first step: until then there is nothing to lose by being interrupted.
    """
    deadline = time.monotonic() + 60 * (request.minutes or math.inf)
    device = resolve_device(processes.device_name(request.device), progress)
    run = Run(request.runs / request.run_name)
    started = threading.Event()

    def mark_started() -> None:
        started.set()
        under_way()

    with ExitStack() as stack:
        stack.enter_context(_explain_errors(device, started))
        stack.enter_context(working_on(device, one_shape=True))
        ranks = stack.enter_context(processes.joined(device))
        progress = progress if ranks.leads else SILENT
        stack.callback(run.unlock)
        if ranks.leads and run.folder.exists():  # A new run gets no folder until it is known to be sound.
            run.lock()
        plan = make_plan(request, run, device, ranks, progress)
        keeper = stack.enter_context(closing(Keeper(run, plan, device, ranks, progress)))
        stop = stop or threading.Event()
        _loop(plan, keeper, lambda: stop.is_set() or time.monotonic() > deadline, mark_started, progress)
        return Outcome(run.folder, keeper.trainer.steps_done, plan.recipe.steps, keeper.seconds)


def rehearse(request: Request, progress: Progress = SILENT) -> Plan:
    """What `train` would do. Nothing is written to the run."""
    run = Run(request.runs / request.run_name)
    return make_plan(request, run, resolve_device(request.device, progress), processes.ALONE, progress)


def _loop(
    plan: Plan,
    keeper: Keeper,
    must_stop: Callable[[], bool],
    under_way: Callable[[], object],
    progress: Progress,
) -> None:
    trainer, steps, first = keeper.trainer, plan.recipe.steps, keeper.trainer.steps_done
    steps_a_row = max(1, min(MOST_STEPS_A_ROW, steps // 100))
    losses, detail = _Losses(), ""
    saved_at, saved_step = time.monotonic(), first
    for step, batch in zip(count(first + 1), plan.batches.between(first, steps)):
        losses.add(trainer.step(batch))

        now = time.monotonic()
        if step == first + 1:
            under_way()
        if step == first + WARMUP_STEPS:
            warm_at = now
        patience = LEAST_SECONDS_UNSAVED if step - saved_step >= steps / 10 else MOST_SECONDS_UNSAVED
        wishes = keeper.ranks.gather((now - saved_at > patience, must_stop() or step == steps))
        saving, stopping = (any(votes) for votes in zip(*wishes, strict=True))
        saving = saving or stopping
        timed = step == first + WARMUP_STEPS + TIMED_STEPS

        if saving or timed or step % steps_a_row == 0:
            means = losses.take_means()
            if not all(map(math.isfinite, means.values())) or (saving and not trainer.is_finite()):
                kept = f"keeps its weights from step {saved_step:,}" if saved_step else "has saved nothing"
                raise CheckError(
                    f"The loss is no longer finite at step {step:,}; the run {kept}. "
                    "Try --precision fp32, or a new run with a lower learning_rate."
                )
            keeper.log(means)
            kind = "likeness" if plan.recipe.one_way else "cycle"
            detail = f"{kind} loss {fmean(means[name] for name in means if name.startswith(kind)):.3f}"
        if timed:
            left = (time.monotonic() - warm_at) / TIMED_STEPS * (steps - step)
            progress.note(f"Expected time: {timedelta(seconds=round(left))}.")
        if saving:
            progress.update(step, steps, "saving")
            keeper.save()
            saved_at, saved_step = time.monotonic(), step
        if stopping:
            return
        if step >= first + WARMUP_STEPS:
            progress.update(step, steps, detail)


@contextmanager
def _explain_errors(device: torch.device, started: threading.Event) -> Iterator[None]:
    """Turn torch's errors into cgx's. Once `started` is set they are CheckErrors, for exit status 1."""
    try:
        yield
    except CheckError:
        raise
    except (CgxError, RuntimeError, MemoryError) as error:
        explained: CgxError
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            explained = UsageError(
                f"{'cpu' if isinstance(error, MemoryError) else device} is out of memory. "
                "Free some memory, or start a new run with a lower batch_size or crop_size."
            )
        elif isinstance(error, TorchDynamoException):
            cause = str(error).strip().partition("\n")[0]
            explained = UnavailableError(f"Compiling failed ({cause}). Train with --set compile=off.")
        elif isinstance(error, CgxError) and started.is_set():
            explained = error
        else:
            raise
        if started.is_set():
            explained = CheckError(f"{explained} The same command resumes the run from its last save.")
        raise explained from error


class _Losses:
    """Sums the terms on the device, since reading one makes the host wait for it."""

    def __init__(self) -> None:
        self._sums: torch.Tensor | float = 0.0
        self._count = 0

    def add(self, terms: dict[str, torch.Tensor]) -> None:
        self._names = list(terms)
        self._sums = torch.stack(list(terms.values())) + self._sums
        self._count += 1

    def take_means(self) -> dict[str, float]:
        means = (torch.as_tensor(self._sums) / self._count).tolist()
        self._sums, self._count = 0.0, 0
        return dict(zip(self._names, means, strict=True))
