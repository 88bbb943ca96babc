"""From `--backend`, `--device` and `--precision` to what this machine can run. Nothing is written."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec

from cyclegan_export.backends import BACKENDS, PRECISIONS, BackendName, Precision
from cyclegan_export.backends.cuda import driver
from cyclegan_export.backends.cuda.support import can_torch_use_first_gpu
from cyclegan_export.errors import UnavailableError, UsageError
from cyclegan_export.machine import format_install_command, require_one_device
from cyclegan_export.prepare.hardware import cpu_name, gpu_names
from cyclegan_export.prepare.model import Kind, Model
from cyclegan_export.progress import SILENT, Progress

OPENVINO_REQUIREMENTS = "openvino>=2026.5", "openvino-telemetry>=2026.5"
RUNS_ON: dict[Kind, tuple[BackendName, ...]] = {
    "weights": BACKENDS,
    "onnx": ("ort", "openvino", "trt"),
    "engine": ("trt",),
}


@dataclass(frozen=True)
class Target:
    backend: BackendName
    device: str
    """cpu, mps or cuda:N."""
    precisions: tuple[Precision, ...]
    """To try in this order."""


def choose_target(
    backend: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    model: Model | None = None,
    progress: Progress = SILENT,
) -> Target:
    """Resolve each `auto`. What is asked for by name never falls back: it is there, or this raises."""
    check_names(backend, precision)
    require_one_device(device)
    kind = model.kind if model else "weights"
    if backend not in ("auto", *RUNS_ON[kind]):
        raise UsageError(
            f"The {backend} backend cannot run an {kind} file. "
            f"Use --backend {' or '.join(RUNS_ON[kind])}, or name the run that it was exported from."
        )
    if backend == "trt" or kind == "engine":
        name: BackendName = "trt"
        device = _trt_device(device, "the .onnx beside the engine" if kind == "engine" else "--backend ort")
    elif backend == "openvino":
        name, device = "openvino", _openvino_device(device)
    elif backend == "ort" or kind == "onnx":
        name, device = "ort", _ort_device(device, progress)
    else:
        device = _torch_device(device, progress)
        # ONNX Runtime is the faster on a CPU, where it computes in fp32 alone.
        on_ort = backend == "auto" and device == "cpu" and precision in ("auto", "fp32")
        name = "ort" if on_ort else "torch"
    if (
        (backend, device, precision) == ("auto", "cpu", "bf16")
        and find_spec("openvino")
        and _openvino_has_bf16()
    ):
        name = "openvino"
    if model and model.precision:
        if precision not in ("auto", model.precision):
            raise UsageError(
                f"{model.name} was exported in {model.precision}, so it cannot run in {precision}. "
                "Leave out --precision, or name the run that it was exported from."
            )
        return Target(name, device, (model.precision,))
    return Target(name, device, _precisions(name, device, precision))


def check_names(backend: str, precision: str) -> None:
    if backend not in ("auto", *BACKENDS):
        raise UsageError(f"There is no backend {backend!r}. Use auto, {', '.join(BACKENDS)}.")
    if precision not in ("auto", *PRECISIONS):
        raise UsageError(f"There is no precision {precision!r}. Use auto, {', '.join(PRECISIONS)}.")


def split_devices(device: str) -> list[str]:
    """The GPUs of `cuda:0,cuda:1` or `cuda:all`. Any other name is one device, for `choose_target`."""
    if device == "cuda:all":
        return [f"cuda:{index}" for index in range(len(gpu_names()))] or ["cuda"]
    names = [name.strip() for name in device.split(",")]
    numbered = all(re.fullmatch(r"cuda:(0|[1-9]\d*)", name) for name in names)
    if len(names) > 1 and not (numbered and len(set(names)) == len(names)):
        raise UsageError(
            f"{device!r} is not a list of different GPUs. Write it as cuda:0,cuda:1, or use cuda:all."
        )
    return names


def _precisions(backend: BackendName, device: str, asked: str) -> tuple[Precision, ...]:
    if asked == "auto":
        return ("fp32",) if device == "cpu" else ("fp16", "fp32")
    if asked == "bf16" and backend not in ("torch", "openvino"):
        raise UsageError(f"The {backend} backend has no bf16. Use another --precision or --backend.")
    if asked == "fp16" and (backend, device) == ("ort", "cpu"):
        raise UsageError("On a CPU, ONNX Runtime computes in fp32 alone. Use --precision fp32, or a GPU.")
    if asked == "fp16" and backend == "openvino":
        raise UsageError("The openvino backend has no fp16. Use --precision fp32 or bf16.")
    if asked == "bf16" and backend == "openvino" and not _openvino_has_bf16():
        raise UnavailableError(f"This CPU ({cpu_name()}) has no bf16 instructions. Use --precision fp32.")
    return tuple(precision for precision in PRECISIONS if precision == asked)


def _torch_device(device: str, progress: Progress = SILENT) -> str:
    if device == "cpu" or (device == "auto" and not can_torch_use_first_gpu(progress)):
        return "cpu"
    from cyclegan_export.backends.devices import resolve_device

    return str(resolve_device(device))


def _ort_device(device: str, progress: Progress) -> str:
    if device == "cpu" or (device == "auto" and not driver.list_gpus()):
        return "cpu"
    from cyclegan_export.backends.ort_backend import find_cuda_error

    gpu_device = _gpu(device, "--device cpu")
    if not (reason := find_cuda_error(driver.list_gpus()[int(gpu_device.removeprefix("cuda:"))])):
        return gpu_device
    if device != "auto":
        raise UnavailableError(f"{gpu_device} is unusable, so use --device cpu: {reason}")
    progress.warn(f"Using the CPU, because {reason}")
    return "cpu"


def _openvino_device(device: str) -> str:
    if device not in ("auto", "cpu"):
        raise UsageError(f"The openvino backend runs only on the CPU. Leave out --device {device}.")
    if not find_spec("openvino"):
        raise UnavailableError(
            f"OpenVINO is not installed. Run: {format_install_command(*OPENVINO_REQUIREMENTS)}"
        )
    return "cpu"


def _openvino_has_bf16() -> bool:
    from cyclegan_export.backends.openvino_backend import has_bf16

    return has_bf16()


def _trt_device(device: str, instead: str) -> str:
    if device in ("cpu", "mps"):
        raise UsageError(
            f"TensorRT runs only on an NVIDIA GPU. Leave out --device {device}, or use {instead}."
        )
    device = _gpu(device, instead if device == "auto" else f"{instead} with --device cpu")
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        raise UnavailableError(f"TensorRT is not installed. Run: {format_install_command('tensorrt')}")
    return _torch_device(device)  # Its buffers are torch tensors.


def _gpu(device: str, instead: str) -> str:
    """`device` as cuda:N, without torch."""
    gpus = [f"cuda:{index}" for index in range(len(gpu_names()))]
    asked = "cuda:0" if device in ("auto", "cuda") else device
    if asked in gpus:
        return asked
    if not gpus and asked.startswith("cuda"):
        hidden = " and that CUDA_VISIBLE_DEVICES does not hide it" * ("CUDA_VISIBLE_DEVICES" in os.environ)
        raise UnavailableError(
            f"No NVIDIA GPU was found. Check that `nvidia-smi` lists one{hidden}, or use {instead}."
        )
    choices = " or ".join([*(f"--device {gpu}" for gpu in gpus), instead])
    raise UnavailableError(f"This backend has no device {device!r} here. Use {choices}.")
