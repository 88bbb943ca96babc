"""What became of each picture, and of the whole job."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

FAILURES_KEPT = 1000


class InUse(NamedTuple):
    backend: str
    device: str
    precision: str

    @staticmethod
    def together(several: Iterable[tuple[str, str, str]]) -> "InUse":
        """Where they differ, each value is named once, as in `cuda:0,cuda:1`."""
        return InUse(*(",".join(dict.fromkeys(values)) for values in zip(*several, strict=True)))


@dataclass
class Outcome:
    """What became of one picture, or of one frame or page."""

    source: Path
    output: Path | None = None
    status: Literal["translated", "flat", "skipped", "failed"] = "failed"
    reason: str | None = None
    source_size: tuple[int, int] | None = None
    """Height and width, like `output_size`."""
    output_size: tuple[int, int] | None = None
    frame: int = 1
    frames: int = 1
    reduced: bool = False
    clipped: bool = False
    flattened: bool = False
    replaced: bool = False

    def failed(self, reason: object) -> "Outcome":
        return Outcome(
            self.source, None, "failed", str(reason), self.source_size, None, self.frame, self.frames
        )

    def to_json(self) -> str:
        """A line of the manifest."""
        line: dict[str, object] = {
            "source": str(self.source),
            "output": self.output and str(self.output),
            "source_size": self.source_size and self.source_size[::-1],
            "output_size": self.output_size and self.output_size[::-1],
            "status": self.status,
        }
        if self.frames > 1:
            line["frame"] = self.frame
        if self.reason:
            line["reason"] = self.reason
        return json.dumps(line)


@dataclass
class Failure:
    source: Path
    reason: str

    @staticmethod
    def of(outcome: Outcome) -> "Failure":
        page = f"frame {outcome.frame} of {outcome.frames}: " if outcome.frames > 1 else ""
        return Failure(outcome.source, f"{page}{outcome.reason}")


@dataclass
class Summary:
    """The counts are of pictures, where each frame or page is one."""

    model: str
    direction: str | None
    size: str
    backend: str | None = None
    """None, like `device` and `precision`, when there was nothing to run."""
    device: str | None = None
    precision: str | None = None
    translated: int = 0
    flat: int = 0
    """Of one colour, and written unchanged."""
    skipped: int = 0
    """Already done by an earlier run."""
    failed: int = 0
    failures: list[Failure] = field(default_factory=list)
    """The first 1,000 of those. The manifest has them all."""
    passed_over: int = 0
    """Files that are hidden or not pictures."""
    excluded: int = 0
    reduced: int = 0
    """Seen by the network at less than their own size."""
    clipped: int = 0
    """With values beyond `--range`."""
    flattened: int = 0
    """Transparent, and written over white because a JPEG cannot be."""
    replaced: int = 0
    """Written in the place of an earlier file."""
    seconds: float = 0
    stopped: str | None = None
    """Why the job ended before its last picture."""

    @property
    def done(self) -> int:
        return self.translated + self.flat + self.skipped + self.failed

    def to_dict(self) -> dict[str, object]:
        return {
            "model": self.model,
            "direction": self.direction,
            "size": self.size,
            "backend": self.backend,
            "device": self.device,
            "precision": self.precision,
            "translated": self.translated,
            "flat": self.flat,
            "skipped": self.skipped,
            "failed": self.failed,
            "failures": [{"source": failure.source, "reason": failure.reason} for failure in self.failures],
            "passed_over": self.passed_over,
            "excluded": self.excluded,
            "reduced": self.reduced,
            "clipped": self.clipped,
            "flattened": self.flattened,
            "replaced": self.replaced,
            "seconds": self.seconds,
            "stopped": self.stopped,
        }

    def add(self, outcome: Outcome) -> None:
        if outcome.status == "failed" and len(self.failures) < FAILURES_KEPT:
            self.failures.append(Failure.of(outcome))
        self.failed += outcome.status == "failed"
        self.translated += outcome.status == "translated"
        self.flat += outcome.status == "flat"
        self.skipped += outcome.status == "skipped"
        self.reduced += outcome.reduced
        self.clipped += outcome.clipped
        self.flattened += outcome.flattened
        self.replaced += outcome.replaced
