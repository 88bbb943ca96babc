"""From a `--device` to a torch device that is really there, and what that device can do."""

import os
import re
import shutil
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from cyclegan_export.backends.cuda import driver
from cyclegan_export.backends.cuda.support import (
    TORCH_ADVICE,
    can_torch_use_first_gpu,
    find_torch_incompatibility,
)
from cyclegan_export.errors import DeviceMemoryError, UnavailableError, UsageError
from cyclegan_export.machine import require_one_device
from cyclegan_export.progress import SILENT, Progress

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
OUT_OF_MEMORY = re.compile("out of memory|DefaultCPUAllocator")

# Metal aborts the process when several threads submit work (pytorch issue 197805).
_mps_lock = threading.RLock()


def resolve_device(name: str, progress: Progress = SILENT) -> torch.device:
    """`auto` is CUDA where torch can use it, else the CPU. A named device never falls back to another."""
    require_one_device(name)
    if name == "auto":
        name = "cuda" if can_torch_use_first_gpu(progress) else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d?))?", name):
        raise UsageError(f"There is no device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UnavailableError("The mps device needs a Mac with Apple silicon. Use --device cpu.")
    if device.type != "cuda":
        return device
    gpus, index = driver.list_gpus(), device.index or 0
    if not gpus:
        raise UnavailableError(
            "No NVIDIA GPU was found. Check that `nvidia-smi` lists one, or use --device cpu."
        )
    if index >= len(gpus):
        raise UnavailableError(f"There is no {name}: the last GPU here is cuda:{len(gpus) - 1}.")
    if reason := find_torch_incompatibility(gpus[index]):
        raise UnavailableError(f"cuda:{index} is unusable: {reason}. {TORCH_ADVICE}, or use --device cpu.")
    return torch.device("cuda", index)


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile is known to work here, and on a GPU Triton, which also needs a C compiler."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not (sys.platform == "linux" and has_headers and shutil.which(os.environ.get("CXX", "g++"))):
        return False
    if device.type == "cuda":
        return find_spec("triton") is not None and driver.list_gpus()[device.index or 0].capability >= (8, 0)
    return device.type == "cpu"


@contextmanager
def working_on(device: torch.device, *, one_shape: bool = False) -> Iterator[None]:
    """Make a GPU the current one, with TF32 off. For `one_shape`, cuDNN first benchmarks its algorithms."""
    if device.type != "cuda":
        with _mps_lock if device.type == "mps" else nullcontext():
            yield
        return
    with torch.cuda.device(device), _configure_cudnn(benchmark=one_shape):
        yield


@contextmanager
def _configure_cudnn(*, benchmark: bool) -> Iterator[None]:
    """Turn TF32 off through the API that the program uses: torch raises where the two APIs disagree."""
    cudnn: Any = torch.backends.cudnn
    try:
        cudnn.allow_tf32  # noqa: B018 (`cudnn.flags` reads it, and it raises in a program on the newer API)
    except RuntimeError:
        pass
    else:
        with cudnn.flags(True, benchmark=benchmark, allow_tf32=False, fp32_precision="ieee"):
            yield
        return
    was_enabled, was_benchmark, precision = cudnn.enabled, cudnn.benchmark, cudnn.conv.fp32_precision
    cudnn.enabled, cudnn.benchmark = True, benchmark
    if precision == "tf32":
        cudnn.conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.enabled, cudnn.benchmark = was_enabled, was_benchmark
        if precision == "tf32":
            cudnn.conv.fp32_precision = precision


@contextmanager
def convert_memory_errors(device: torch.device) -> Iterator[None]:
    """Raise DeviceMemoryError for a failed allocation, which only CUDA gives an exception class."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceMemoryError(f"{device} is out of memory.") from error


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))
