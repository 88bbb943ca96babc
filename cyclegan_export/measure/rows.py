"""What was measured, as data and as text. `compare` and `bench` both give a Findings."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from cyclegan_export.images import Pixels
from cyclegan_export.measure.trial import Trial
from cyclegan_export.prepare.describe import serialize_setting
from cyclegan_export.prepare.parity import Parity
from cyclegan_export.prepare.survey import Setting

SETTING_HEADER = ("Backend", "Device", "Precision")


class Table(NamedTuple):
    header: Sequence[str]
    """A title may have two lines."""
    cells: Sequence[Sequence[str]]
    labels: int
    """How many columns are words, before the figures."""


@dataclass(frozen=True)
class Spread:
    """One figure from several repeats."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    def to_dict(self) -> dict[str, object]:
        return {"median": self.median, "least": self.least, "most": self.most}

    def __str__(self) -> str:
        return f"{rounded(self.median)} {f'±{(self.most - self.least) / 2 / self.median:.0%}':>4}"


@dataclass(frozen=True)
class Speed:
    """A setting's figures from fresh processes."""

    processes: int
    start_seconds: Spread
    pictures_per_second: Spread
    latency_calls: int
    latency_ms: float
    latency_p95_ms: float | None
    """None when the calls are too few to say."""
    peak_bytes: int | None
    gpu_bytes: int | None
    lanes: int
    batch_size: int

    def to_dict(self) -> dict[str, object]:
        return {
            "processes": self.processes,
            "start_seconds": self.start_seconds.to_dict(),
            "pictures_per_second": self.pictures_per_second.to_dict(),
            "latency_calls": self.latency_calls,
            "latency_ms": self.latency_ms,
            "latency_p95_ms": self.latency_p95_ms,
            "peak_bytes": self.peak_bytes,
            "gpu_bytes": self.gpu_bytes,
            "lanes": self.lanes,
            "batch_size": self.batch_size,
        }


@dataclass(frozen=True)
class Worst:
    """The picture on which a backend is furthest from the reference."""

    path: Path
    source: Pixels
    expected: Pixels
    result: Pixels


@dataclass
class Row:
    """One setting's figures, and the error that kept it from having the rest."""

    setting: Setting
    parity: Parity | None = None
    worst: Worst | None = None
    ms_per_picture: float | None = None
    speed: Speed | None = None
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is None and self.parity is not None and self.parity.passed

    @property
    def verdict(self) -> str:
        return "pass" if self.passed else "FAIL"

    def as_data(self) -> dict[str, object]:
        return {
            **serialize_setting(self.setting),
            "passed": self.passed,
            "worst_difference": self.parity and self.parity.worst_difference,
            # JSON has no infinity, which is the PSNR of identical pictures.
            "psnr": self.parity.psnr if self.parity and math.isfinite(self.parity.psnr) else None,
            "worst_picture": self.worst and self.worst.path,
            "ms_per_picture": self.ms_per_picture,
            **(self.speed.to_dict() if self.speed else {}),
            "error": self.error,
        }


@dataclass(frozen=True)
class Advice:
    """The flags for a long folder job, and where its time then goes."""

    flags: str
    stage_ms: dict[str, float]
    """Of the clock, for each picture, with every core at work."""
    pictures_per_second: float
    lines: list[str]

    def to_dict(self) -> dict[str, object]:
        return {
            "flags": self.flags,
            "stage_ms": self.stage_ms,
            "pictures_per_second": self.pictures_per_second,
            "lines": self.lines,
        }


@dataclass(frozen=True)
class Findings:
    trial: Trial
    rows: list[Row]
    table: Table
    legend: str = ""
    advice: Advice | None = None

    def failures(self) -> list[str]:
        return [f"Failed: {row.setting}: {row.error or row.parity}" for row in self.rows if not row.passed]

    def as_data(self) -> dict[str, object]:
        trial = self.trial
        return {
            "model": trial.model.name,
            "direction": trial.model.direction,
            "reference": trial.reference,
            "pictures": list(trial.pictures),
            "flat": trial.flat,
            "unreadable": {str(path): reason for path, reason in trial.unreadable.items()},
            "left_out": trial.left_out,
            "rows": [row.as_data() for row in self.rows],
            **({"advice": self.advice.to_dict()} if self.advice else {}),
        }


def rounded(value: float | None) -> str:
    """To about three figures, which is all that a timing has."""
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
