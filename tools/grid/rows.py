"""What is kept of a cell, as one line of a JSON-lines file."""

from dataclasses import dataclass
from pathlib import Path

import msgspec


@dataclass(frozen=True)
class Result:
    name: str
    seconds: list[float]
    median_seconds: float
    speedups: dict[str, float]
    """For a peer, and cgx on each backend: the median, over the rounds, of this time divided by cgx's."""
    worst_levels: int | None
    """The largest difference from the reference's pixels; None for the network alone."""
    psnr: float | None
    """Of the worst picture; None too where every pixel is the same."""


@dataclass(frozen=True)
class Row:
    job: str
    """The whole cell, in words."""
    model: str
    kind: str
    """The job's name."""
    pictures: str
    count: int
    precision: str
    cold: bool
    machine: str
    results: list[Result]
    reference: str | None
    scaling_psnr: float | None
    floor_seconds: float | None
    passed: bool

    @property
    def ours(self) -> list[Result]:
        return [result for result in self.results if not result.speedups]

    @property
    def peers(self) -> list[Result]:
        """The fastest first."""
        return sorted((result for result in self.results if result.speedups), key=lambda r: r.median_seconds)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def append(row: Row, path: Path) -> None:
    with path.open("a") as file:
        print(row.to_json(), file=file)


def newest(path: Path) -> list[tuple[Row, Result]]:
    """For each cell and backend of cgx, the last row that has it."""
    rows = msgspec.json.Decoder(Row).decode_lines(path.read_bytes())
    found = {(r.model, r.kind, r.precision, r.cold, our.name): (r, our) for r in rows for our in r.ours}
    return list(found.values())
