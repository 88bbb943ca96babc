"""TensorRT engines: built on demand, kept in the cache, and checked before they are used."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from cyclegan_export.backends import Backend, Precision
from cyclegan_export.backends.trt_backend import Gpu, TrtBackend, find_gpu
from cyclegan_export.errors import CheckError, ModelError, PictureError, UsageError
from cyclegan_export.export.engine import RTX, TensorRt, build_engine, load_tensorrt
from cyclegan_export.export.engine_file import EngineFacts, engine_facts
from cyclegan_export.export.profile import Io, Profile
from cyclegan_export.files import digest
from cyclegan_export.images import Pixels
from cyclegan_export.prepare.cache import MutableEntry, cached
from cyclegan_export.prepare.fitted import Fitted, check_profile, with_pixel_io
from cyclegan_export.prepare.graphs import half_graph, portable_graph
from cyclegan_export.prepare.model import Model, read_model
from cyclegan_export.prepare.parity import Parity, remembered
from cyclegan_export.progress import SILENT, Progress


@dataclass(frozen=True)
class Builder:
    """A TensorRT and what it builds for: a GPU that is here, or only a compute capability."""

    trt: TensorRt
    capability: str
    gpu: Gpu | None = None

    def __post_init__(self) -> None:
        self.trt.require(self.capability)

    def __str__(self) -> str:
        return f"{self.trt} for compute capability {self.capability}"

    @classmethod
    def here(cls, device: str = "auto", flavour: str | None = None) -> "Builder":
        gpu = find_gpu(device)
        return cls(load_tensorrt(flavour), gpu.capability, gpu)

    @classmethod
    def for_target(cls, capability: str) -> "Builder":
        return cls(load_tensorrt(RTX), capability)

    def build(self, graph: Path, profile: Profile, progress: Progress) -> Path:
        """An engine in the cache, not yet checked."""

        def make(destination: Path) -> None:
            progress.note(f"Building an engine for the shape {profile} with {self}. This can take minutes.")
            with self.gpu.current() if self.gpu else nullcontext():
                destination.write_bytes(build_engine(self.trt, graph, profile, self.capability))

        return cached(["engine", digest(graph), profile, *self._key], ".engine", make)

    def load(
        self, engine: Path, profile: Profile, io: Io, reference: Model, precision: Precision
    ) -> tuple[Fitted, Parity]:
        """The engine on the GPU, once it has passed the parity check there."""
        assert self.gpu is not None
        content = digest(engine)
        kernels = MutableEntry(("kernels", content, *self._key), ".bin")
        run = with_pixel_io(TrtBackend(self.trt, engine, self.gpu, kernels), io)
        key = content, reference.path.name, precision, *self._key
        return Fitted(run, profile), remembered(
            key, lambda: check_profile(run, reference, precision, profile)
        )

    @property
    def _key(self) -> tuple[object, ...]:
        return str(self), self.gpu and self.gpu.name


class Engines:
    """A Backend for pictures of any size: one that no engine takes yet gets an engine of its own."""

    def __init__(self, builder: Builder, model: Model, precision: Precision, progress: Progress) -> None:
        self.builder, self.model, self.precision, self.progress = builder, model, precision, progress
        self.loaded: list[Fitted] = []
        self._failures: dict[Profile, str] = {}
        self._building = threading.Lock()

    def __call__(self, pixels: Pixels) -> Pixels:
        height, width = pixels.shape[1:3]
        engine = self._find(height, width)
        if engine is None:
            with self._building:
                engine = self._find(height, width) or self._add_midway(Profile.fitting(height, width))
        return engine(pixels)

    def add(self, profile: Profile) -> Fitted:
        graph = (half_graph if self.precision == "fp16" else portable_graph)(self.model, self.progress)
        file = self.builder.build(graph, profile, self.progress)
        try:
            engine, _ = self.builder.load(file, profile, "uint8", self.model, self.precision)
        except ModelError as error:
            file.unlink(missing_ok=True)
            raise ModelError(f"{error} Run the command again to rebuild it, or use --backend ort.") from error
        self.loaded.append(engine)
        return engine

    def _add_midway(self, profile: Profile) -> Fitted:
        """A size that gets no engine fails its own pictures, not the job; and is not tried twice."""
        if profile not in self._failures:
            try:
                return self.add(profile)
            except CheckError as error:
                self._failures[profile] = str(error)
        raise PictureError(self._failures[profile])

    def _find(self, height: int, width: int) -> Fitted | None:
        return next((engine for engine in self.loaded if engine.profile.takes(height, width)), None)


def open_trt(model: Model, device: str, precision: Precision, progress: Progress = SILENT) -> Backend:
    if precision == "bf16":
        raise UsageError("The trt backend has no bf16. Use --precision fp16 or fp32.")
    if model.kind == "engine":
        return _open_engine_file(model.path, device, precision, progress)
    engines = Engines(Builder.here(device), model, precision, progress)
    engines.add(Profile.fitting())
    return engines


def _open_engine_file(file: Path, device: str, precision: Precision, progress: Progress) -> Engines:
    facts = engine_facts(file)
    if precision != facts.precision:
        raise UsageError(f"{file.name} computes in {facts.precision}. Leave out --precision {precision}.")
    builder = Builder.here(device, facts.flavour)
    graph = file.with_name(facts.onnx)
    advice = f"Rebuild it with: {facts.command}"
    if fault := _fault(file, graph, facts, builder):
        raise ModelError(f"{file.name} {fault}. {advice}")
    if not facts.checked:
        progress.note(f"{file.name} was built without a GPU, so its first load here checks it.")
    engines = Engines(builder, read_model(graph, file.name), precision, progress)
    try:
        engines.loaded.append(builder.load(file, facts.profile, facts.io, engines.model, precision)[0])
    except ModelError as error:
        raise ModelError(f"{error} {advice}") from error
    return engines


def _fault(file: Path, graph: Path, facts: EngineFacts, builder: Builder) -> str | None:
    """Why an engine file cannot be used. TensorRT is never given one that is known to be bad."""
    if digest(file) != facts.sha256:
        return "is damaged or cut off"
    if (facts.version, facts.capability) != (builder.trt.version, builder.capability):
        return (
            f"was built by {facts.flavour} {facts.version} for compute capability {facts.capability}; "
            f"this is {builder.trt} on {builder.capability}"
        )
    if not graph.is_file():
        return f"is checked against {graph.name}, which is not beside it. Copy that file too"
    if digest(graph) != facts.onnx_sha256:
        return f"is out of date: {graph.name} has changed since it was built"
    return None
