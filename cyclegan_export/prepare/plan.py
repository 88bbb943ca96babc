"""How a job is spread over a device: lanes, threads and batch sizes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cyclegan_export.export import CpuPrecision, Strided
from cyclegan_export.models.spec import GeneratorSpec, ResnetSpec, UnetSpec

GPU_LANES = 2  # One batch is copied while the other is computed.
GPU_BATCH_PIXELS = 32 * 256 * 256
GPU_LARGEST_BATCH = 256
CPU_BATCH_PIXELS = 256 * 256
# A U-Net's deep levels spend their time reading weights, which a batch reads once.
CPU_UNET_BATCH_PIXELS = 8 * 128 * 128
CPU_LARGEST_BATCH = 16
# The maps of a wide ResNet take about 1 kB a pixel, so large pictures share cores instead of taking one each.
CPU_PIXELS_AT_ONCE = 64 * 256 * 256
# Times that, with Winograd at full resolution, and on OpenVINO.
FULL_RESOLUTION_MEMORY = 4
OPENVINO_MEMORY = 2
# Large Winograd tiles lose on smaller pictures.
LARGE_TILE_PICTURE_PIXELS = 176 * 176
# Norms sum one row or column at a time. Beyond this length, even that float32 sum drifts.
LONGEST_SIDE_IN_ONE_SUM = 8192


class Payback(NamedTuple):
    """The `Job.work` that repays making and loading a tuned graph."""

    tuned: float
    large_tiles: float
    deep_levels: float
    all_levels: float


PAYBACK = {"ort": Payback(0, 16, 0, 2), "openvino": Payback(2, 16, 100, 100)}


class Tuning(NamedTuple):
    """The arguments of `tune_for_cpu`."""

    tile: Literal[4, 8] = 4
    strided: Strided = "none"
    precision: CpuPrecision = "fp32"


@dataclass(frozen=True)
class Job:
    """The caller's estimate of the work."""

    pictures: int = 1000
    """A lower bound will do."""
    pixels: int = 256 * 256
    """In one picture, as the network sees it."""
    in_turn: bool = False
    """Whether the caller makes one call at a time, which should then have all the cores."""

    def work(self, cores: int) -> float:
        """For each core, in pictures of 256x256. Loading takes as long however many cores there are."""
        return self.pictures * self.pixels / (256 * 256) / cores


@dataclass(frozen=True)
class Plan:
    lanes: int
    """How many calls to keep going at once."""
    threads: int
    """How many cores one call may use."""
    batch_pixels: int
    largest_batch: int
    tuning: Tuning | None = None
    """None where the graph with its original convolutions finishes first."""
    keeps_compiled: bool = False
    """Whether OpenVINO's compiled form of the graph goes into the cache too."""

    def batch_size(self, height: int, width: int) -> int:
        """A power of two, so that a runtime meets few shapes."""
        fits = min(self.batch_pixels // (height * width), self.largest_batch)
        return 1 << max(fits.bit_length() - 1, 0)


def plan_job(
    job: Job,
    spec: GeneratorSpec | None,
    backend: str,
    device: str,
    cores: int,
    most_pixels: int = CPU_PIXELS_AT_ONCE,
) -> Plan:
    """`most_pixels` is how many a CPU has the memory for."""
    if device != "cpu":
        # Metal takes its commands from one thread at a time.
        return Plan(1 if device == "mps" else GPU_LANES, 1, GPU_BATCH_PIXELS, GPU_LARGEST_BATCH)
    at_once = CPU_PIXELS_AT_ONCE // _crowding(spec) // (OPENVINO_MEMORY if backend == "openvino" else 1)
    at_once = min(at_once, most_pixels)
    # One picture on each core beats all cores on one picture; cores that get no picture help the others.
    lanes = max(1, min(cores, 1 if job.in_turn else job.pictures, at_once // max(job.pixels, 1)))
    # ONNX Runtime's lanes share one pool of helpers; in the other runtimes, each has its own.
    threads = cores - lanes + 1 if backend == "ort" else cores // lanes
    batch_pixels = CPU_UNET_BATCH_PIXELS if isinstance(spec, UnetSpec) else CPU_BATCH_PIXELS
    return Plan(
        lanes,
        threads,
        batch_pixels=min(batch_pixels, at_once // lanes),
        largest_batch=min(CPU_LARGEST_BATCH, job.pictures // lanes),
        tuning=_tuning(job, spec, PAYBACK[backend], cores) if backend in PAYBACK else None,
    )


def memory_factor(spec: GeneratorSpec | None, backend: str, tuning: Tuning | None) -> int:
    """How many times the memory of the portable graph on ONNX Runtime a picture takes."""
    return (2 if tuning and _crowding(spec) > 1 else 1) * (OPENVINO_MEMORY if backend == "openvino" else 1)


def _crowding(spec: GeneratorSpec | None) -> int:
    resamples = isinstance(spec, ResnetSpec) and (spec.downsample, spec.upsample) != ("stride", "transpose")
    return FULL_RESOLUTION_MEMORY if resamples else 1


def _tuning(job: Job, spec: GeneratorSpec | None, payback: Payback, cores: int) -> Tuning | None:
    if _crowding(spec) > 1 and job.pixels > CPU_PIXELS_AT_ONCE // 2:
        return None  # The portable graph needs half the memory.
    work = job.work(cores)
    strided: Strided = "none"
    if not isinstance(spec, ResnetSpec) and work >= payback.deep_levels:
        strided = "all" if work >= payback.all_levels else "deep"
    has_trunk = not isinstance(spec, UnetSpec)
    large = has_trunk and work >= payback.large_tiles and job.pixels >= LARGE_TILE_PICTURE_PIXELS
    return Tuning(8 if large else 4, strided) if work >= payback.tuned else None
