"""The `ort` backend: ONNX Runtime on the CPU or on CUDA."""

import io
import os
import re
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from cyclegan_export.backends import INSTALL_ORT_GPU, REINSTALL_ORT
from cyclegan_export.backends.cuda.driver import GpuInfo, find_incompatibility
from cyclegan_export.errors import DeviceMemoryError, ModelError, UnavailableError, UsageError
from cyclegan_export.images import Pixels

# ONNX Runtime sends usage data unless this is set when it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FATAL_ONLY = 4

# The runtime's exceptions share no base class but Exception, and only their text tells a lack of memory.
OUT_OF_MEMORY = re.compile(
    "Failed to allocate|out of memory|bad.alloc|ALLOC_FAILED|Available memory of", re.IGNORECASE
)


def find_cuda_error(gpu: GpuInfo) -> str | None:
    """Why the CUDA provider cannot run on `gpu`, and the fix. Being listed as available proves nothing."""
    if CUDA not in ort.get_available_providers():
        return f"this ONNX Runtime has no CUDA. Run: {REINSTALL_ORT}"
    if reason := find_incompatibility(gpu, "ONNX Runtime", ort.cuda_version):
        return f"{reason}."
    if failures := _preload_cuda_libraries():
        return f"ONNX Runtime lacks a CUDA library ({'; '.join(failures)}). Run: {INSTALL_ORT_GPU}"
    return None


@cache
def _preload_cuda_libraries() -> list[str]:
    """Return a line for each library that did not load, which `preload_dlls` reports only by printing."""
    with redirect_stdout(io.StringIO()) as output:
        ort.preload_dlls()
    return [line for line in output.getvalue().splitlines() if line.startswith("Failed to load")]


class OrtGraph:
    """An ONNX file or its bytes, run as it is. Several calls may run at once, on `threads` cores each."""

    def __init__(self, graph: Path | bytes, device: str = "cpu", threads: int = 1) -> None:
        self.name = graph if isinstance(graph, Path) else "a part of the model"
        self.device = device
        provider, settings = _provider(device)
        try:
            self.session = ort.InferenceSession(
                graph, _options(threads), [(provider, settings)], enable_fallback=False
            )
        except Exception as error:
            if provider == CUDA and re.search("CUDA failure|CUDNN failure", str(error)):
                raise self._error(error, _no_cuda(device)) from error
            raise self._error(error, ModelError(f"ONNX Runtime cannot load {self.name}: {error}")) from error
        # A session whose provider did not load goes on with the CPU, and only logs it.
        if self.session.get_providers()[0] != provider:
            raise _no_cuda(device)

    def outputs(self, inputs: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        try:
            return list(self.session.run(None, inputs))
        except Exception as error:
            given = " and ".join(f"{array.dtype} {list(array.shape)}" for array in inputs.values())
            raise self._error(error, ModelError(f"{self.name} cannot run on {given}: {error}")) from error

    def _error(self, cause: Exception, otherwise: Exception) -> Exception:
        if isinstance(cause, MemoryError) or OUT_OF_MEMORY.search(str(cause)):
            return DeviceMemoryError(f"{self.device} is out of memory.")
        return otherwise


class OrtBackend(OrtGraph):
    """A generator's ONNX file."""

    def __init__(self, graph: Path, device: str = "cpu", threads: int = 1) -> None:
        super().__init__(graph, device, threads)
        inputs = self.session.get_inputs()
        if len(inputs) != 1:
            raise ModelError(f"{graph} takes {len(inputs)} inputs, and a generator takes one picture.")
        self.input_name = inputs[0].name

    def __call__(self, pixels: Pixels) -> Pixels:
        return self.run(pixels)

    def run(self, array: NDArray[Any]) -> NDArray[Any]:
        """The graph's first output, whatever its type and layout."""
        return self.outputs({self.input_name: array})[0]


def _options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY  # Every error also arrives as an exception.
    options.intra_op_num_threads = threads
    # Idle workers would otherwise spin on the cores that decode and encode.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A memory pattern is one more block of memory for each new picture size, kept for good.
    options.enable_mem_pattern = False
    return options


def _provider(device: str) -> tuple[str, dict[str, str]]:
    if device == "cpu":
        return CPU, {}
    cuda = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not cuda:
        raise UsageError(f"The ort backend has no device {device!r}. Use cpu, cuda or cuda:N.")
    ort.set_default_logger_severity(FATAL_ONLY)  # It would log, at length, what `_no_cuda` says.
    _preload_cuda_libraries()
    # The default, exhaustive search for convolution kernels would repeat for each new picture size.
    return CUDA, {"device_id": cuda[1] or "0", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}


def _no_cuda(device: str) -> UnavailableError:
    return UnavailableError(
        f"ONNX Runtime cannot start on {device}. Check that `nvidia-smi` lists that GPU, "
        "and what `cgx info` reports. Or use --backend torch, or --device cpu."
    )
