"""Feeding a GPU: pinned memory, and a CUDA graph for each shape that keeps coming."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from cyclegan_export.backends import Precision
from cyclegan_export.backends.cuda.fallback import OptimizationError
from cyclegan_export.backends.cuda.graph import Replayed
from cyclegan_export.backends.devices import can_compile, is_out_of_memory, working_on
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.images import Pixels

# Each graph holds on to the memory of all its maps.
GRAPHS_KEPT = 6
CALLS_BEFORE_A_GRAPH = 2
MOST_PIXELS_IN_A_GRAPH = 1 << 21

# One for all GPUs, since cuDNN's settings and the capture of a graph are the whole process's.
queueing_lock = threading.Lock()


class CudaBackend(TorchBackend):
    """`optimized` adds the Triton kernels and CUDA graphs, whose failure raises OptimizationError."""

    def __init__(
        self, weights: Path, device: str = "cuda", precision: Precision = "fp16", *, optimized: bool = True
    ) -> None:
        super().__init__(weights, device, precision)
        self._is_optimized = optimized
        if optimized and precision != "fp32" and can_compile(self.device):
            with _convert_optimization_errors():
                from cyclegan_export.backends.cuda.fused import fuse

                any_size = self.module.get_submodule("any_size")
                any_size.network = fuse(any_size.get_submodule("network"), self.dtype)
        stream = torch.cuda.Stream(self.device)
        self._runner_for = lru_cache(GRAPHS_KEPT)(
            lambda shape: Replayed(self.forward, CALLS_BEFORE_A_GRAPH, stream)
        )

    def _from_host(self, pixels: Pixels) -> Tensor:
        # cuDNN takes longer to plan for a new shape than to run it, so batches grow to a power of two.
        count = len(pixels)
        shape = 1 << (count - 1).bit_length(), *pixels.shape[1:]
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        staged.numpy()[:count] = pixels
        done = torch.cuda.Event(blocking=True)
        # The lock covers queueing the work and not waiting for it, so the next batch is queued meanwhile.
        with queueing_lock, working_on(self.device):
            try:
                result = self.on_device(staged.to(self.device, non_blocking=True))
            except torch.OutOfMemoryError:
                self._runner_for.cache_clear()
                raise
            result = result.to("cpu", non_blocking=True)
            done.record()
        done.synchronize()
        return result[:count]

    def on_device(self, pixels: Tensor) -> Tensor:
        """`forward`, as a graph once this shape has come a few times. The next call overwrites the result."""
        if not self._is_optimized:
            return self.forward(pixels)
        with _convert_optimization_errors():
            if pixels.shape[:3].numel() > MOST_PIXELS_IN_A_GRAPH:
                self._runner_for.cache_clear()  # Here memory counts for more than launches.
                return self.forward(pixels)
            return self._runner_for(pixels.shape)(pixels)


@contextmanager
def _convert_optimization_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton, its C compiler and CUDA have no common exception class.
        if is_out_of_memory(error):
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise OptimizationError(f"{type(error).__name__}: {first_line}") from error
