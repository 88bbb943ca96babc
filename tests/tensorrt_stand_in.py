"""A strict stand-in for TensorRT, which computes with ONNX Runtime, and for the GPU where there is none.

It keeps TensorRT's documented rules, and like TensorRT it reports a breach with a log line and False or None.
What would be undefined behaviour on a GPU is an AssertionError here.
"""

import ctypes
import enum
import json
import math
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import torch

from cyclegan_export.backends import trt_backend
from cyclegan_export.backends.cuda.driver import GpuInfo
from cyclegan_export.backends.ort_backend import ort
from tests.fake_gpus import install_fake_gpus

ALIGNMENT = 256
RTX_ONLY = {
    "ComputeCapability",
    "DynamicShapesKernelSpecializationStrategy",
    "IRuntimeCache",
    "IRuntimeConfig",
}
SCRATCH_BYTES_PER_VALUE = 16


def install(monkeypatch, package="tensorrt", version="11.4.0.106", gpu=None):
    """Make `package` the only TensorRT here, and return the switches and counters that a test may use."""
    gpu = gpu or FakeGpu()
    gpu.install(monkeypatch)
    state = SimpleNamespace(
        gpu=gpu, version=version, built=[], ran=[], specialized=[], refuse=set(), spoil=lambda out: out
    )
    module = ModuleType(package)
    module.__spec__, module.__version__ = ModuleSpec(package, None), version
    vars(module).update(bindings(state, is_rtx=package == "tensorrt_rtx"))
    for name in "tensorrt", "tensorrt_rtx":
        monkeypatch.setitem(sys.modules, name, module if name == package else None)
    return state


def bindings(state, is_rtx):
    """The classes that cgx uses, under their real names. A method named in `state.refuse` fails."""

    def fail(logger, message, result=None):
        logger.log(ILogger.Severity.ERROR, message)
        logger.log(ILogger.Severity.ERROR, "a consequence of the first error")
        return result

    def specialize_kernels(config, shape):
        if shape not in config._cache._shapes:
            state.specialized.append(
                (tuple(shape), config.dynamic_shapes_kernel_specialization_strategy.name)
            )
            config._cache._shapes = [*config._cache._shapes, shape]

    class ILogger:
        Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    class DataType(enum.Enum):
        FLOAT, UINT8 = np.float32, np.uint8

    class NetworkDefinitionCreationFlag(enum.IntEnum):
        STRONGLY_TYPED = 1

    class BuilderFlag(enum.Enum):
        TF32 = enum.auto()

    class ExecutionContextAllocationStrategy(enum.Enum):
        STATIC, USER_MANAGED = 0, 2

    class ComputeCapability(enum.Enum):
        SM75, SM80, SM86, SM89, SM120, SM121 = "7.5", "8.0", "8.6", "8.9", "12.0", "12.1"

    class ITensor(SimpleNamespace):
        name = dtype = shape = None

    class INetworkDefinition:
        def get_input(self, index):
            value = onnx.load_from_string(self._graph).graph.input[index]
            tensor = value.type.tensor_type
            dtype = DataType(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).type)
            return ITensor(name=value.name, dtype=dtype, shape=[d.dim_value or -1 for d in tensor.shape.dim])

    class ParserError:
        def desc(self):
            return "the model is not ONNX"

    class OnnxParser:
        def __init__(self, network, logger):
            self._network = network

        def parse(self, model, path=None):
            self._network._graph = bytes(model)
            return "parse" not in state.refuse

        def get_error(self, index):
            return ParserError()

    class IOptimizationProfile:
        def set_shape(self, input, min, opt, max):
            if not all(0 <= a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
                raise ValueError("Shape provided for min, opt or max is inconsistent with other shapes.")
            self._shapes = {input: [list(min), list(opt), list(max)]}

    class IBuilderConfig:
        def __init__(self):
            self._flags, self._profiles, self._capability = {BuilderFlag.TF32}, [], None

        def clear_flag(self, flag):
            self._flags.discard(flag)

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._shapes)
            return -1 if "add_optimization_profile" in state.refuse else len(self._profiles) - 1

        if is_rtx:
            num_compute_capabilities = 0

            def set_compute_capability(self, compute_capability, index):
                self._capability = compute_capability.value
                return index < self.num_compute_capabilities and "set_compute_capability" not in state.refuse

    class Builder:
        def __init__(self, logger):
            self._logger = logger

        def create_network(self, flags=0):
            typed = flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
            assert typed or not state.version.startswith("10."), "TensorRT 10 would choose its own precisions"
            return INetworkDefinition()

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            assert BuilderFlag.TF32 not in config._flags, "TF32 would make fp32 inexact"
            entry = network.get_input(0)
            shapes = config._profiles[0].get(entry.name) if config._profiles else None
            if not shapes or any(
                d not in (-1, n) for s in shapes for d, n in zip(entry.shape, s, strict=True)
            ):
                return fail(self._logger, "the profile does not fit the network's input")
            state.built.append(shapes)
            if "build_serialized_network" in state.refuse:
                return fail(self._logger, "no tactic was found")
            head = [state.version, config._capability or state.gpu.current_capability(), shapes]
            return memoryview(json.dumps(head).encode() + b"\n" + network._graph)

    class Runtime:
        def __init__(self, logger):
            self._logger = logger

        def deserialize_cuda_engine(self, serialized_engine):
            head, _, graph = bytes(serialized_engine).partition(b"\n")
            version, capability, shapes = json.loads(head)
            here = state.version, state.gpu.current_capability()
            if (version, capability) != here or "deserialize_cuda_engine" in state.refuse:
                return fail(self._logger, "the engine is incompatible")
            options = ort.SessionOptions()
            options.intra_op_num_threads = 1
            engine = ICudaEngine()
            engine._session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
            engine._shapes, engine._logger, engine._runtime = shapes, self._logger, weakref.ref(self)
            return engine

    class DynamicShapesKernelSpecializationStrategy(enum.Enum):
        LAZY, EAGER = 0, 1

    class IRuntimeCache:
        _shapes = ()

        def serialize(self):
            return memoryview(json.dumps(self._shapes).encode())

        def deserialize(self, blob):
            self._shapes = json.loads(blob)
            return True

    class IRuntimeConfig:
        dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY

        def __init__(self):
            self._allocation, self._cache = ExecutionContextAllocationStrategy.STATIC, IRuntimeCache()

        def set_execution_context_allocation_strategy(self, strategy):
            self._allocation = strategy

        def create_runtime_cache(self):
            return IRuntimeCache()

        def set_runtime_cache(self, cache):
            self._cache = cache
            return True

    class ICudaEngine:
        if is_rtx:

            def create_runtime_config(self):
                return IRuntimeConfig()

        def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
            config = strategy
            if not isinstance(config, IRuntimeConfig):
                config = IRuntimeConfig()
                config._allocation = strategy
            assert self._runtime(), "a runtime must outlive its engines"
            if "create_execution_context" in state.refuse:
                return fail(self._logger, "no context")
            context = IExecutionContext()
            context._engine, context._addresses, context._shape = self, {}, None
            context._config, context._memory = config, None
            context._needs_memory = config._allocation == ExecutionContextAllocationStrategy.USER_MANAGED
            return context

    class IExecutionContext:
        def set_device_memory(self, memory, size):
            assert not memory % ALIGNMENT, "the scratch memory is not aligned"
            assert size >= self._scratch, "the scratch memory is too small"
            self._memory = memory

        def set_input_shape(self, name, shape):
            least, _, most = self._engine._shapes
            inside = len(shape) == 4 and all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True))
            if name != "input" or not inside or "set_input_shape" in state.refuse:
                return fail(self._engine._logger, "the shape is outside the profile", False)
            self._shape, self._scratch, self._thread = tuple(shape), None, threading.get_ident()
            time.sleep(0.001)  # Lets another thread in, if nothing keeps it out.
            return True

        def get_tensor_shape(self, name):
            declared = self._engine._session.get_outputs()[0].shape
            if self._shape is None or "get_tensor_shape" in state.refuse:
                return -1, -1, -1, -1
            return tuple(d if isinstance(d, int) else n for d, n in zip(declared, self._shape, strict=True))

        def update_device_memory_size_for_shapes(self):
            self._scratch = SCRATCH_BYTES_PER_VALUE * math.prod(self._shape)
            return self._scratch

        def set_tensor_address(self, name, memory):
            if name not in ("input", "output") or memory % ALIGNMENT or "set_tensor_address" in state.refuse:
                return fail(self._engine._logger, "the address is not aligned", False)
            self._addresses[name] = memory
            return True

        def execute_async_v3(self, stream_handle):
            engine, gpu = self._engine, state.gpu
            ready = self._shape and len(self._addresses) == 2 and (self._memory or not self._needs_memory)
            if not ready or "execute_async_v3" in state.refuse:
                return fail(engine._logger, "the context is not ready", False)
            assert self._thread == threading.get_ident(), "two threads share one context"
            assert stream_handle, "the default stream stalls the whole device"
            assert engine._runtime(), "a runtime must outlive its engines"
            dtype = np.dtype(np.uint8 if "uint8" in engine._session.get_inputs()[0].type else np.float32)
            with gpu.queued_on(stream_handle):
                if self._needs_memory:
                    gpu.read(self._memory, self._scratch)
                given = gpu.read(self._addresses["input"], math.prod(self._shape) * dtype.itemsize)
                [output] = engine._session.run(None, {"input": given.view(dtype).reshape(self._shape)})
                gpu.write(self._addresses["output"], state.spoil(output).reshape(-1).view(np.uint8))
            state.ran.append(self._shape)
            if is_rtx:
                specialize_kernels(self._config, list(self._shape))
            return True

    classes = {name: value for name, value in locals().items() if isinstance(value, type)}
    return {name: value for name, value in classes.items() if is_rtx or name not in RTX_ONLY}


class FakeGpu:
    """Host memory as a GPU's. It also stands in for the `torch` that the backend sees."""

    def __init__(self, capability="8.9", name="Stand-in GPU"):
        major, minor = map(int, capability.split("."))
        self.capability, self.name = capability, name
        self.largest_allocation, self.unfinished = math.inf, set()
        self._buffers, self._thread = weakref.WeakValueDictionary(), threading.local()
        self._info = GpuInfo(name, (major, minor), 13)
        self.cuda = SimpleNamespace(
            device=lambda device: self._setting("device", device),
            stream=lambda stream: self._setting("stream", stream.cuda_stream),
            Stream=self._new_stream,
        )

    def install(self, monkeypatch):
        monkeypatch.setattr(trt_backend, "torch", self)
        install_fake_gpus(monkeypatch, [self._info])

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, size, *, dtype, device=None, pin_memory=False):
        if device is None:
            assert pin_memory, "copies from pageable memory do not overlap with the GPU's work"
            return torch.empty(size, dtype=dtype)
        count = int(np.prod(size)) * dtype.itemsize
        if count > self.largest_allocation:
            raise torch.OutOfMemoryError("CUDA out of memory")
        block = torch.full([count + ALIGNMENT], 0xAB, dtype=torch.uint8)
        start = -block.data_ptr() % ALIGNMENT
        buffer = block[start : start + count].view(dtype).view(size)
        self._buffers[buffer.data_ptr()] = buffer
        return buffer

    def current_capability(self):
        assert getattr(self._thread, "device", None), "no device is current on this thread"
        return self.capability

    @contextmanager
    def queued_on(self, stream):
        self.current_capability()
        assert stream == getattr(self._thread, "stream", None), "the copies are on another stream"
        self.unfinished.add(stream)
        yield

    def read(self, address, count):
        assert address in self._buffers, "this is no live buffer on the device"
        assert count <= self._buffers[address].nbytes, "the buffer is too small"
        return np.frombuffer(ctypes.string_at(address, count), np.uint8)

    def write(self, address, values):
        self.read(address, len(values))
        ctypes.memmove(address, values.tobytes(), len(values))

    def _new_stream(self, device):
        stream = SimpleNamespace(synchronize=lambda: self.unfinished.discard(stream.cuda_stream))
        stream.cuda_stream = id(stream)
        return stream

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self._thread, name, None)
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            setattr(self._thread, name, before)


class RealGpu:
    """A CUDA device. Results arrive late on their stream, so a caller that does not wait reads rubbish."""

    DELAY_CYCLES = 20_000_000

    def install(self, monkeypatch):
        pass

    def current_capability(self):
        return "{}.{}".format(*torch.cuda.get_device_capability())

    def queued_on(self, stream):
        return torch.cuda.stream(torch.cuda.ExternalStream(stream))

    def read(self, address, count):
        return self._view(address, count).cpu().numpy()

    def write(self, address, values):
        ready, buffer = torch.tensor(values, device="cuda"), self._view(address, len(values))
        torch.cuda._sleep(self.DELAY_CYCLES)
        buffer.copy_(ready)

    def _view(self, address, count):
        memory = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory), device="cuda")
