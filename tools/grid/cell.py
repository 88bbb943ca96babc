"""One cell of the grid, and the command that each contestant runs in it."""

import sys
from dataclasses import dataclass
from pathlib import Path

from peers.plain_export import Shape, export

from cyclegan_export.backends import Precision
from cyclegan_export.files import atomic
from cyclegan_export.machine import cores
from grid.jobs import Job
from grid.models import Subject

SCRIPTS = Path(__file__).parent.parent / "peers"
PEERS = ("eager", "plain_ort", "plain_openvino")
ALONE_SECONDS = 3


@dataclass(frozen=True)
class Cell:
    subject: Subject
    job: Job
    precision: Precision
    cold: bool
    kept: Path
    """The folder of what later cells can use: exports and caches."""
    scratch: Path

    @property
    def alone(self) -> bool:
        return self.job.name == "network"

    @property
    def cache(self) -> Path:
        return self.scratch / "cold" if self.cold else self.kept / "cache"

    def contestants(self, backends: tuple[str, ...], peers: list[str]) -> tuple[list[str], list[str]]:
        """Ours and theirs."""
        if self.precision == "bf16":
            return ["cgx_openvino"], ["plain_openvino"]
        # A cold start is held against an export and a run, and eager exports nothing.
        return [f"cgx_{name}" for name in backends], [p for p in peers if not (self.cold and p == "eager")]

    def command(self, name: str, source: Path) -> list[str]:
        """The contestant writes into the folder of its name."""
        words = self._peer(name) if name in PEERS else self._cgx(name.removeprefix("cgx_"))
        return [sys.executable, *map(str, [*words, source, self.scratch / name])]

    def _cgx(self, backend: str) -> list[object]:
        if self.alone:
            return [
                SCRIPTS.with_name("grid") / "cgx_alone.py",
                self.subject.source,
                backend,
                self.precision,
                ALONE_SECONDS,
            ]
        words = ["-m", "cyclegan_export", "translate", "--model", self.subject.source, "--device", "cpu"]
        words += ["--backend", backend, "--precision", self.precision]
        return [*words, "--size", self.job.short_side or "native"]

    def _peer(self, name: str) -> list[object]:
        job, weights = self.job, self.subject.weights
        calls = cores() if self.alone else len(job.sizes) // job.batch
        words = [SCRIPTS / f"{name}.py", "--cores", cores(), "--batch", job.batch]
        words += ["--multiple", self.subject.spec.size_multiple]
        words += ["--short-side", job.short_side] if job.short_side else []
        words += ["--alone", ALONE_SECONDS] if self.alone else []
        words += ["--bf16"] if self.precision == "bf16" else []
        if name == "eager":
            return [*words, weights]
        words += ["--lanes", min(cores(), calls)]
        shape = self._shape()
        if self.cold:
            words += ["--shape", *shape] if shape else []
            return [*words, "--export", weights, self.cache / "plain.onnx"]
        # The name of the weights holds a checksum of their content.
        graph = self.kept / f"{weights.stem[-24:]}-{'x'.join(map(str, shape or ['any']))}.onnx"
        if not graph.exists():
            with atomic(graph) as partial:
                export(weights, partial, shape)
        return [*words, graph]

    def _shape(self) -> Shape | None:
        """A fixed one wherever the job allows it, which is the faster."""
        (width, height), *others = set(self.job.network_sizes(self.subject.spec))
        return None if others else (self.job.batch, height, width)
