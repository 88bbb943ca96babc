"""The `trt` backend: one TensorRT engine, with its buffers and its stream from torch."""

import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from cyclegan_export.backends.cuda import driver
from cyclegan_export.backends.devices import convert_memory_errors, resolve_device
from cyclegan_export.errors import DeviceMemoryError, ModelError, UnavailableError, UsageError
from cyclegan_export.export.engine import RTX, TensorRt


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: str

    def current(self) -> torch.cuda.device:
        """TensorRT works on the calling thread's current device."""
        return torch.cuda.device(self.device)


def find_gpu(device: str) -> Gpu:
    if device in ("cpu", "mps"):
        raise UsageError(
            f"TensorRT runs only on an NVIDIA GPU. Leave out --device {device}, or --backend trt."
        )
    if not driver.list_gpus():
        raise UnavailableError(
            "TensorRT needs an NVIDIA GPU, and none was found. "
            "`cgx export --target SM` builds engines without one."
        )
    found = resolve_device("cuda" if device == "auto" else device)
    gpu = driver.list_gpus()[found.index]
    return Gpu(found, gpu.name, "{}.{}".format(*gpu.capability))


class KernelStore(Protocol):
    """Keeps the kernels that TensorRT-RTX compiled for an engine from one process to the next."""

    def read(self) -> bytes | None: ...

    def write(self, content: bytes, /) -> None: ...


class TrtBackend:
    """An engine file, run as it is. Calls from several threads take turns."""

    def __init__(
        self, trt: TensorRt, engine: Path, gpu: Gpu, kernel_store: KernelStore | None = None
    ) -> None:
        self.trt, self.gpu = trt, gpu
        self._kernel_store = kernel_store if trt.flavour == RTX else None
        self._specialized_shapes: set[torch.Size] = set()
        self.turn = threading.Lock()
        trt.forget_errors()
        with gpu.current():
            self.stream = torch.cuda.Stream(gpu.device)
            self.runtime = trt.api.Runtime(trt.logger)
            self.engine = self.runtime.deserialize_cuda_engine(engine.read_bytes())
            if self.engine is None:
                raise self._failure(f"load {engine.name}")
            self.context = self._create_context()
            if self.context is None:
                raise self._failure(f"start {engine.name}")

    def _create_context(self) -> Any:
        api = self.trt.api
        # TensorRT would allocate for the profile's largest shape, so a smaller batch would free nothing.
        allocation = api.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.trt.flavour != RTX:
            return self.engine.create_execution_context(allocation)
        config = self._config = self.engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(allocation)
        # By default a new shape starts on fallback kernels, so the parity check would not see the job's.
        config.dynamic_shapes_kernel_specialization_strategy = (
            api.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._runtime_cache = config.create_runtime_cache()
        if self._kernel_store and (kernels := self._kernel_store.read()):
            self._runtime_cache.deserialize(kernels)  # It rejects those of another driver or GPU.
            self.trt.forget_errors()
        if not config.set_runtime_cache(self._runtime_cache):
            return None
        return self.engine.create_execution_context(config)

    def __call__(self, batch: NDArray[Any]) -> NDArray[Any]:
        """The engine's output for a batch within its profile: uint8 for uint8, float32 for float32."""
        dtype = torch.uint8 if batch.dtype == np.uint8 else torch.float32
        with self.gpu.current(), torch.cuda.stream(self.stream):
            staged = torch.empty(batch.shape, dtype=dtype, pin_memory=True)
            staged.numpy()[:] = batch
            with self.turn, convert_memory_errors(self.gpu.device):
                result = self._run(staged)
                if self._kernel_store and staged.shape not in self._specialized_shapes:
                    self._specialized_shapes.add(staged.shape)
                    self._kernel_store.write(bytes(self._runtime_cache.serialize()))
        return result.numpy().copy()  # So that the pinned buffer serves the next call.

    def _run(self, staged: torch.Tensor) -> torch.Tensor:
        context, device = self.context, self.gpu.device
        if not context.set_input_shape("input", tuple(staged.shape)):
            raise self._failure(f"take the shape {list(staged.shape)}")
        shape = tuple(context.get_tensor_shape("output"))
        if not shape or min(shape) < 1:
            raise self._failure(f"size the output for the shape {list(staged.shape)}")
        source = torch.empty(staged.shape, dtype=staged.dtype, device=device)
        target = torch.empty(shape, dtype=staged.dtype, device=device)
        scratch = torch.empty(
            context.update_device_memory_size_for_shapes(), dtype=torch.uint8, device=device
        )
        result = torch.empty(shape, dtype=staged.dtype, pin_memory=True)

        context.set_device_memory(scratch.data_ptr(), scratch.numel())
        for name, buffer in ("input", source), ("output", target):
            if not context.set_tensor_address(name, buffer.data_ptr()):
                raise self._failure(f"take the buffer for its {name}")
        try:
            source.copy_(staged, non_blocking=True)
            if not context.execute_async_v3(self.stream.cuda_stream):
                raise self._failure("run the engine")
            result.copy_(target, non_blocking=True)
        finally:
            self.stream.synchronize()
        return result

    def _failure(self, action: str) -> Exception:
        reason = self.trt.reason()
        if re.search("out ?of ?memory", reason, re.IGNORECASE):
            return DeviceMemoryError(f"{self.gpu.device} is out of memory.")
        return ModelError(f"{self.trt} could not {action}: {reason}.")
