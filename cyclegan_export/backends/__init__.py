"""One small interface and its implementations. They only run, and each imports its own runtime."""

from typing import Literal, Protocol, get_args

from cyclegan_export.images import Pixels
from cyclegan_export.machine import format_install_command, format_pip_command

BackendName = Literal["torch", "ort", "openvino", "trt"]
Precision = Literal["fp32", "fp16", "bf16"]
BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

INSTALL_ORT_GPU = format_install_command("onnxruntime-gpu[cuda,cudnn]")
REINSTALL_ORT = f"{format_pip_command('uninstall', 'onnxruntime', 'onnxruntime-gpu')} && {INSTALL_ORT_GPU}"


class Backend(Protocol):
    """A generator, loaded and ready to run. Several threads may call it at once."""

    def __call__(self, pixels: Pixels, /) -> Pixels:
        """Translate a uint8 [N, H, W, C] batch, or raise DeviceMemoryError if it does not fit."""
