"""Nothing runs unchecked: a backend's pictures beside the reference's."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cyclegan_export.backends import Backend, Precision
from cyclegan_export.bundled import SAMPLES
from cyclegan_export.errors import CheckError, ModelError
from cyclegan_export.images import Pixels
from cyclegan_export.images.flat import is_flat
from cyclegan_export.prepare.cache import cached, is_cached
from cyclegan_export.prepare.graphs import make_reference_graph
from cyclegan_export.prepare.model import Model, read_model

MOST_LEVELS_IN_FP32 = 1
LEAST_PSNR = {"fp16": 45.0, "bf16": 40.0}

# Odd sizes, one tall and one wide, and a batch; together less than half of one 256x256 picture.
PROBES = ((("astronaut.jpg",), 127, 109), (("cat.jpg", "coffee.jpg"), 70, 101))
LOW_CONTRAST_SIZE = 127, 109
# This offset changes every rounding of a float32 computation, but not its exact result by a visible amount.
PERTURBATION_LEVELS = 2**-10
MIN_EXACT_PSNR = 60.0
"""An output counts as exact if the offset changes no more than 6.5% of its values, by 1 level each."""

Case = tuple[Pixels, Pixels]
"""A batch of probes and its expected output."""


class Reference(NamedTuple):
    photos: list[Case]
    low_contrast: list[Case]


@dataclass(frozen=True)
class Parity:
    """How far the worst picture is from the reference's."""

    precision: Precision
    worst_difference: int
    """In levels of 255."""
    psnr: float
    """In dB; infinite when every pixel is the same."""

    @property
    def passed(self) -> bool:
        if self.precision == "fp32":
            return self.worst_difference <= MOST_LEVELS_IN_FP32
        return self.psnr >= LEAST_PSNR[self.precision]

    def __str__(self) -> str:
        if self.precision == "fp32":
            return f"worst pixel {self.worst_difference} of 255 off, where fp32 allows {MOST_LEVELS_IN_FP32}"
        least = LEAST_PSNR[self.precision]
        return f"worst picture at {self.psnr:.1f} dB, where {self.precision} needs {least:.0f}"


def measure_parity(results: Iterable[Pixels], expected: Iterable[Pixels], precision: Precision) -> Parity:
    """Compare two sequences of batches, picture by picture."""
    worst_difference, worst_error = 0, 0.0
    for result, reference in zip(results, expected, strict=True):
        if (result.shape, result.dtype) != (reference.shape, reference.dtype):
            raise CheckError(
                f"The parity check failed: the result is {result.dtype} {list(result.shape)}, "
                f"and should be {reference.dtype} {list(reference.shape)}."
            )
        difference = np.abs(result.astype(np.int32) - reference)
        worst_difference = max(worst_difference, int(difference.max()))
        worst_error = max(worst_error, float(np.square(difference).mean(axis=(1, 2, 3)).max()))
    psnr = 10 * math.log10(255**2 / worst_error) if worst_error else math.inf
    return Parity(precision, worst_difference, psnr)


def probes(model: Model, *, repeats: bool = False) -> list[Pixels]:
    """The batches of real pictures on which `model` is checked.

    `repeats` adds more of one shape, for a backend that records a shape that keeps coming and replays it.
    """
    batches = [np.stack([probe(name, h, w, model.in_channels) for name in names]) for names, h, w in PROBES]
    return batches + [np.flip(batches[-1], axis).copy() for axis in range(3) if repeats]


def probe(sample: str, height: int, width: int, channels: int) -> Pixels:
    """One bundled sample at any size."""
    from cyclegan_export.images.fit import resize
    from cyclegan_export.images.read import read_picture

    pixels = resize(read_picture(SAMPLES / sample).pixels, height, width)
    return np.take(pixels, range(channels), axis=2, mode="wrap")


def make_low_contrast_probes(channels: int) -> Pixels:
    """A near-black image with one brighter pixel, and a near-white one with a darker rectangle."""
    batch = np.full((2, *LOW_CONTRAST_SIZE, channels), 250, np.uint8)
    batch[0] = 3
    batch[0, 40, 70] += 1
    batch[1, 60:67, 20:50] -= 1
    return batch


def open_reference(model: Model) -> Backend:
    """PyTorch in fp32 on the CPU; for an ONNX file or an engine, the untuned graph with float64 norms."""
    model = _resolve_engine(model)
    return _open_stable_reference(model) or _open_original(model)


def check_parity(
    candidate: Backend, model: Model, precision: Precision, batches: Sequence[Pixels] | None = None
) -> Parity:
    """Run the photo probes, or `batches`, beside the reference; raise CheckError if they differ too much."""
    photos = load_reference(model, "cpu").photos
    cases = list(zip(batches, map(open_reference(model), batches), strict=True)) if batches else photos
    return _check_cases(candidate, model, precision, cases)


def check_once(candidate: Backend, model: Model, precision: Precision, device: str, *key: object) -> None:
    """Check `candidate` on the probes, unless the cache holds the result for `key`."""

    def check() -> Parity:
        reference = load_reference(model, device)
        low_contrast = reference.low_contrast if precision == "fp32" else []
        return _check_cases(candidate, model, precision, reference.photos + low_contrast)

    # A failure in 16 bits is a property of the model. One in fp32 is a fault, which may have been repaired.
    remembered((model.path.name, precision, *key), check, cache_failure=precision != "fp32")


def load_reference(model: Model, device: str) -> Reference:
    """Raise ModelError if the model overflows or ignores its input.

    The cache entry holds the probes with their outputs, so a change of image decoder cannot separate them,
    and only a model's first check needs torch.
    """

    def make(destination: Path) -> None:
        reference = _compute_reference(_resolve_engine(model), repeats=device != "cpu")
        arrays = chain.from_iterable(reference.photos + reference.low_contrast)
        np.savez(destination, *arrays, photo_count=len(reference.photos))

    with np.load(cached(_reference_key(model, device), ".npz", make)) as archive:
        arrays = dict(archive)
    photo_count = arrays.pop("photo_count")
    cases = [(batch, expected) for batch, expected in batched(arrays.values(), 2)]
    return Reference(cases[:photo_count], cases[photo_count:])


def has_reference(model: Model, device: str) -> bool:
    return is_cached(_reference_key(model, device), ".npz")


def _reference_key(model: Model, device: str) -> list[object]:
    return ["reference", _resolve_engine(model).path.name, device != "cpu"]


def _compute_reference(model: Model, *, repeats: bool) -> Reference:
    batches = probes(model, repeats=repeats)
    outputs = list(map(_open_original(model), batches))
    # Every backend would reproduce a constant, so comparing with it would prove nothing.
    cat, coffee = outputs[1]
    if np.array_equal(cat, coffee) or (is_flat(cat) and is_flat(coffee)):
        raise ModelError(
            f"{model.name} failed the parity check: its output is constant. Its weights overflow in fp32, "
            "or its training diverged. Use an earlier checkpoint."
        )
    reference = _open_stable_reference(model)
    low_contrast = _select_low_contrast_cases(reference, model.in_channels) if reference else []
    return Reference(list(zip(batches, outputs, strict=True)), low_contrast)


def _select_low_contrast_cases(reference: Callable[[Any], Pixels], channels: int) -> list[Case]:
    """Keep the probes on which the reference is exact, since no backend can reproduce its rounding errors."""
    batch = make_low_contrast_probes(channels)
    expected, perturbed = reference(batch), reference(batch + np.float32(PERTURBATION_LEVELS))
    parities = (measure_parity([perturbed[[i]]], [expected[[i]]], "fp32") for i in range(len(batch)))
    is_exact = [parity.passed and parity.psnr >= MIN_EXACT_PSNR for parity in parities]
    return [(batch[is_exact], expected[is_exact])] if any(is_exact) else []


def _resolve_engine(model: Model) -> Model:
    """Return the ONNX model that an engine was built from. Any other model is returned unchanged."""
    if model.kind != "engine":
        return model
    from cyclegan_export.export.engine_file import engine_facts

    graph = model.source.with_name(engine_facts(model.source).onnx)
    if not graph.is_file():
        raise ModelError(f"{model.name} is checked against {graph.name}. Copy that file beside it.")
    return read_model(graph, model.name)


def _open_original(model: Model) -> Backend:
    if model.kind == "onnx":
        from cyclegan_export.backends.ort_backend import OrtBackend

        return OrtBackend(model.path)
    from cyclegan_export.backends.torch_backend import TorchBackend
    from cyclegan_export.models.weights import check_finite_weights, reject_overflow

    backend = TorchBackend(model.path)
    check_finite_weights(backend.module.state_dict(), model.source)
    reject_overflow(backend.module, model.source)
    return backend


def _open_stable_reference(model: Model) -> Backend | None:
    """A reference that also accepts fractional pixel values, or None if the norms cannot be rewritten."""
    if model.kind != "onnx":
        return _open_original(model)  # PyTorch accumulates the statistics in float64.
    from cyclegan_export.backends.ort_backend import OrtBackend

    try:
        backend = OrtBackend(make_reference_graph(model))
    except ModelError:
        return None
    return lambda pixels: backend.run(pixels.astype(np.float32))


def _check_cases(candidate: Backend, model: Model, precision: Precision, cases: Sequence[Case]) -> Parity:
    batches, expected = zip(*cases, strict=True)
    parity = measure_parity(map(candidate, batches), expected, precision)
    if not parity.passed:
        raise CheckError(f"{model.name} failed the parity check in {parity.precision}: {parity}.")
    return parity


def remembered(key: Sequence[object], check: Callable[[], Parity], *, cache_failure: bool = True) -> Parity:
    """The outcome of `check`, which runs once for each `key`. A cached failure is raised again."""

    def make(destination: Path) -> None:
        try:
            verdict = asdict(check())
        except CheckError as error:
            if not cache_failure:
                raise
            verdict = {"failure": str(error)}
        destination.write_text(json.dumps(verdict))

    verdict = json.loads(cached(["parity", *key], ".json", make).read_text())
    if "failure" in verdict:
        raise CheckError(verdict["failure"])
    return Parity(**verdict)
