"""Which backends work on this machine, why the rest do not, and what is wrong with the install."""

import platform
import sys
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from cyclegan_export.backends import BACKENDS, REINSTALL_ORT, Precision
from cyclegan_export.backends.cuda import driver
from cyclegan_export.backends.cuda.support import TORCH_ADVICE, find_torch_incompatibility
from cyclegan_export.errors import CgxError
from cyclegan_export.prepare.hardware import gpu_names
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.software import versions
from cyclegan_export.prepare.target import RUNS_ON, choose_target


class Setting(NamedTuple):
    backend: str
    device: str
    precision: Precision

    def __str__(self) -> str:
        return f"{self.backend} on {self.device} in {self.precision}"


def survey(
    backends: Sequence[str] = (),
    device: str = "auto",
    precisions: Sequence[str] = (),
    model: Model | None = None,
) -> tuple[list[Setting], dict[str, str]]:
    """Every setting that can run here, and the reason for each backend that has none.

    A backend, a device or a precision that is named and cannot run raises its error instead.
    """
    devices = [device] if device != "auto" else ["cpu", *_accelerators()]
    able = RUNS_ON[model.kind if model else "weights"]
    settings: list[Setting] = []
    by_backend: dict[str, CgxError] = {}
    by_precision: dict[str, CgxError] = {}
    for backend, place, precision in product(backends or BACKENDS, devices, precisions or ["auto"]):
        try:
            # These have one kind of device, and `auto` gives the reason that a user wants.
            where = "auto" if backend in ("openvino", "trt") and device == "auto" else place
            target = choose_target(backend, where, precision, model)
        except CgxError as error:
            by_backend[backend] = error
            if backend in able or backends:
                by_precision.setdefault(precision, error)
        else:
            settings += [Setting(target.backend, target.device, each) for each in reversed(target.precisions)]
    left_out = {name: error for name, error in by_backend.items() if all(s.backend != name for s in settings)}
    unmet = [left_out[name] for name in backends if name in left_out]
    unmet += [by_precision[name] for name in precisions if all(s.precision != name for s in settings)]
    if unmet or not settings:
        raise unmet[0] if unmet else left_out[able[0]]
    return list(dict.fromkeys(settings)), {name: str(error) for name, error in left_out.items()}


def install_faults() -> list[str]:
    """What silently costs this install its GPU, each with the fix."""
    faults = []
    if {"onnxruntime", "onnxruntime-gpu"} <= versions().keys():
        faults.append(
            "onnxruntime and onnxruntime-gpu are both installed. They overwrite each other's files, "
            f"which can take CUDA from the ort backend. Run: {REINSTALL_ORT}"
        )
    for index, gpu in enumerate(driver.list_gpus()):
        from cyclegan_export.backends.ort_backend import find_cuda_error

        if reason := find_torch_incompatibility(gpu):
            faults.append(f"torch cannot use cuda:{index}, because {reason}. {TORCH_ADVICE}.")
        if reason := find_cuda_error(gpu):
            faults.append(f"The ort backend cannot use cuda:{index}, because {reason}")
    return faults


def _accelerators() -> list[str]:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return ["mps"]
    return ["cuda"] if gpu_names() else []
