"""From the rows to the flags to use, and to where a folder job's time then goes."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cyclegan_export.images import Pixels
from cyclegan_export.images.write import write_picture
from cyclegan_export.machine import cores
from cyclegan_export.measure.rows import Advice, Row, Speed, rounded
from cyclegan_export.measure.timing import repeat
from cyclegan_export.measure.trial import Trial
from cyclegan_export.prepare.describe import serialize_setting
from cyclegan_export.prepare.survey import Setting
from cyclegan_export.prepare.target import choose_target


class Choice(NamedTuple):
    setting: Setting
    speed: Speed
    job_ms: float
    """For each picture of a long job, from file to file."""

    @property
    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in serialize_setting(self.setting).items())


def advise(trial: Trial, rows: Sequence[Row], results: Sequence[Pixels], seconds: float) -> Advice | None:
    """Among the rows that passed. Decoding and encoding are each timed for `seconds`."""
    decode = _ms_each([partial(trial.read, path) for path in trial.pictures], seconds)
    with tempfile.TemporaryDirectory() as folder:
        encode = _ms_each([partial(write_picture, Path(folder, "out.png"), r) for r in results], seconds)
    target = choose_target(model=trial.model)
    default = Setting(target.backend, target.device, target.precisions[0])
    return recommend(rows, default, decode / cores(), encode / cores())


def recommend(rows: Sequence[Row], default: Setting, decode_ms: float, encode_ms: float) -> Advice | None:
    choices = []
    for row in rows:
        if row.passed and row.speed:
            # A CPU's three stages share its cores, whereas a GPU works beside them.
            parts = decode_ms + encode_ms, 1000 / row.speed.pictures_per_second.median
            choices.append(
                Choice(row.setting, row.speed, (sum if row.setting.device == "cpu" else max)(parts))
            )
    if not choices:
        return None
    best, remarks = _choose(sorted(choices, key=lambda choice: choice.job_ms), default)
    network_ms = 1000 / best.speed.pictures_per_second.median
    stages = {"decode": decode_ms, "network": network_ms, "encode": encode_ms}
    shares = (f"{name} {rounded(ms)} ms ({ms / sum(stages.values()):.0%})" for name, ms in stages.items())
    lines = [
        f"Use: {best.flags}",
        f"A long folder job then does about {rounded(1000 / best.job_ms)} pictures a second. Each takes:",
        f"  {', '.join(shares)}",
        *remarks,
    ]
    return Advice(best.flags, stages, 1000 / best.job_ms, lines)


def _choose(choices: Sequence[Choice], default: Setting) -> tuple[Choice, list[str]]:
    """The best of `choices`, which come fastest first, and what to say of it and the rest."""
    best, lines = choices[0], []
    usual = next((choice for choice in choices if choice.setting == default), None)
    if usual and (
        usual.job_ms == best.job_ms
        or usual.speed.pictures_per_second.most >= best.speed.pictures_per_second.least
    ):
        best = usual
        lines.append("Those flags are the defaults; no row beats them by more than the spread.")
    elif usual:
        lines.append(
            f"Those flags are {usual.job_ms / best.job_ms:.2f}x as fast as the defaults ({default})."
        )
    exact = next((choice for choice in choices if choice.setting.precision == "fp32"), best)
    if best.setting.precision != exact.setting.precision:
        lines.append(f"In full precision: {exact.flags}")
    quick = min(choices, key=lambda choice: choice.speed.start_seconds.median)
    if quick.speed.start_seconds.most < best.speed.start_seconds.least:
        head_start_ms = 1000 * (best.speed.start_seconds.median - quick.speed.start_seconds.median)
        lag_ms = quick.job_ms - best.job_ms
        limit = f"Below {2 + int(head_start_ms / lag_ms):,} pictures" if lag_ms > 0 else "To start sooner"
        lines.append(f"{limit}: {quick.flags}")
    return best, lines


def _ms_each(calls: Sequence[Callable[[], object]], seconds: float) -> float:
    return statistics.fmean(statistics.median(repeat(call, seconds / len(calls))) for call in calls)
