"""The `openvino` backend: OpenVINO on the CPU."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import LifoQueue

import numpy as np

from cyclegan_export.backends import Precision
from cyclegan_export.errors import DeviceMemoryError, ModelError
from cyclegan_export.images import Pixels

# Importing OpenVINO sends a usage event unless this is set.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino as ov

COMPILED = ".blob"
OUT_OF_MEMORY = re.compile("Failed to allocate|bad.alloc", re.IGNORECASE)

# OpenVINO can deadlock when two threads make its first exchange with NumPy at once, so they take turns.
_exchange = threading.Lock()
# Each Core gives its thread a new stack for signals. Two that are freed out of turn leave it dangling, and
# the next Ctrl-C crashes the process. So there is one, for good.
_core = ov.Core()


def has_bf16() -> bool:
    """Whether this CPU computes in bf16. Elsewhere OpenVINO takes the hint without a word."""
    return "BF16" in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def save_compiled(graph: Path, precision: Precision, destination: Path) -> None:
    """Write a form of an ONNX file that loads sooner, and only suits this kind of CPU."""
    with _loading(graph):
        compiled = _core.compile_model(graph, "CPU", _computing_in(precision))
        destination.write_bytes(compiled.export_model().getbuffer())


class OpenvinoBackend:
    """An ONNX file or its compiled form, for any size. `lanes` calls run at once, on `threads` cores each."""

    def __init__(self, graph: Path, precision: Precision = "fp32", lanes: int = 1, threads: int = 1) -> None:
        self.graph = graph
        settings = {
            **_computing_in(precision),
            "NUM_STREAMS": str(lanes),
            "INFERENCE_NUM_THREADS": lanes * threads,
            "ENABLE_HYPER_THREADING": True,
            # Two processes would pin their threads to the same cores.
            "ENABLE_CPU_PINNING": False,
        }
        with _loading(graph):
            if graph.suffix == COMPILED:
                # The model reads its weights from this mapping, and does not keep it alive.
                with _exchange:
                    self._mapped = ov.Tensor(np.memmap(graph, np.uint8, "c"), shared_memory=True)
                self.compiled = _core.import_model(self._mapped, "CPU", settings)
            else:
                self.compiled = _core.compile_model(graph, "CPU", settings)
        self._idle: LifoQueue[ov.InferRequest] = LifoQueue()
        for _ in range(lanes):
            self._idle.put(self.compiled.create_infer_request())

    def __call__(self, pixels: Pixels) -> Pixels:
        request = self._idle.get()
        try:
            with _exchange:
                request.set_input_tensor(ov.Tensor(np.ascontiguousarray(pixels)))
            request.start_async()
            request.wait()
            with _exchange:
                return np.array(request.get_output_tensor().data)
        except (RuntimeError, MemoryError) as error:
            raise _error(error, f"{self.graph} cannot run on {pixels.dtype} {list(pixels.shape)}") from error
        finally:
            self._idle.put(request)


def _computing_in(precision: Precision) -> dict[str, str]:
    """Left to itself, OpenVINO computes in bf16 wherever the CPU can."""
    return {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}


@contextmanager
def _loading(graph: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise _error(error, f"OpenVINO cannot load {graph}") from error


def _error(cause: Exception, failure: str) -> Exception:
    if isinstance(cause, MemoryError) or OUT_OF_MEMORY.search(str(cause)):
        return DeviceMemoryError("cpu is out of memory.")
    return ModelError(f"{failure}: {' '.join(str(cause).split())}")
