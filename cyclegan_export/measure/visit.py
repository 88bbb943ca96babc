"""Measures one setting in a process of its own, which starts as `cgx translate` does."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from cyclegan_export.errors import CheckError
from cyclegan_export.machine import cores
from cyclegan_export.measure.timing import ms_per_picture, repeat, time_calls
from cyclegan_export.measure.trial import Trial
from cyclegan_export.prepare.model import read_model
from cyclegan_export.prepare.survey import Setting
from cyclegan_export.prepare.translator import open_translator
from cyclegan_export.translate.pipeline import LEAST_COST, PIXELS_A_CORE

WANTED_CALLS = 10
"""For a percentile's sake, latency may take four times its share to get them."""
# The first three imports are there for what they cost a real job.
PROGRAM = """
import cyclegan_export.cli.main, cyclegan_export.cli.translate, cyclegan_export.translate.folder
from cyclegan_export.measure.visit import serve
serve()
"""


@dataclass(frozen=True)
class Visit:
    start_seconds: float
    ms_per_picture: float
    latencies_ms: list[float]
    peak_bytes: int | None
    gpu_bytes: int | None
    lanes: int
    batch_size: int


def visit(trial: Trial, setting: Setting, seconds: float) -> Visit:
    """`seconds` are timed, half for throughput and half for latency."""
    gpu_before = _gpu_bytes_in_use(setting.device)
    # The process decodes the pictures for itself.
    order = replace(trial, pictures={}), list(trial.pictures), trial.typical, trial.job, setting, seconds
    done = subprocess.run(
        [sys.executable, "-P", "-c", PROGRAM],
        input=pickle.dumps((*order, time.time())),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckError(f"Its own process ended with status {done.returncode}. {last_words}".strip())
    found = Visit(**json.loads(done.stdout.splitlines()[-1]))
    return replace(found, gpu_bytes=found.gpu_bytes and found.gpu_bytes - (gpu_before or 0))


def serve() -> None:
    """The other end of `visit`."""
    trial, paths, typical, job, setting, seconds, launched = pickle.load(sys.stdin.buffer)
    # For its cost alone, since the file may have changed.
    read_model(trial.model.source, trial.model.name, trial.model.requested_ranges)
    picture = trial.read(typical).pixels
    translator = open_translator(trial.model, **setting._asdict(), job=job)
    translator(picture[None])
    start_seconds = time.time() - launched

    pictures = [trial.read(path).pixels for path in paths]
    # A long job's readers run ahead until their queue is full.
    queue_length = cores() * PIXELS_A_CORE // max(LEAST_COST, picture.shape[0] * picture.shape[1])
    _waiting = [picture.copy() for _ in range(queue_length - len(pictures))]
    each = ms_per_picture(translator, pictures, seconds / 2)
    memory = _peak_bytes(), _gpu_bytes_in_use(setting.device)
    plan = translator.lanes, translator.batch_size(*picture.shape[:2])

    if setting.device == "cpu":  # There a job of one picture gives it every core.
        del translator
        translator = open_translator(trial.model, **setting._asdict(), job=replace(job, pictures=1))
    [latencies] = time_calls(translator, picture[None], seconds / 2)
    while len(latencies) < WANTED_CALLS and sum(latencies) < 2000 * seconds:
        latencies += repeat(partial(translator, picture[None]), 0)
    print(f"\n{json.dumps(asdict(Visit(start_seconds, each, latencies, *memory, *plan)))}")


def _peak_bytes() -> int | None:
    """The most RAM that this process has held."""
    if sys.platform == "linux":
        # There getrusage begins at the peak of the parent, which has loaded every runtime.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    elif sys.platform == "darwin":  # noqa: RET505 (mypy follows only this form)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    else:
        return None


def _gpu_bytes_in_use(device: str) -> int | None:
    """By every process. A runtime keeps what it has once needed, so this holds its peak."""
    if not device.startswith("cuda"):
        return None
    import torch

    free, total = torch.cuda.mem_get_info(device)
    return total - free
