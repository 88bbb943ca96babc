"""GPUs, drivers and installs that cannot work, and failures on one that should. No test needs a GPU."""

import json
import shlex
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement

from cyclegan_export import bundled
from cyclegan_export.backends import ort_backend, torch_backend
from cyclegan_export.backends.cuda import backend as cuda_backend
from cyclegan_export.backends.cuda.driver import GpuInfo
from cyclegan_export.backends.devices import resolve_device, working_on
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import DeviceMemoryError, UnavailableError
from cyclegan_export.machine import format_install_command
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.target import choose_target
from cyclegan_export.prepare.translator import open_translator
from tests.fake_gpus import T4, install_fake_gpus

ROOT = Path(__file__).parents[2]
ONNX_MODEL = SimpleNamespace(name="m.onnx", kind="onnx", precision=None, card=None)
V100 = GpuInfo("Tesla V100", (7, 0), 13)
UNUSABLE_GPUS = [
    (V100, {}, "Tesla V100 has compute capability 7.0, and torch's CUDA 13.0 needs 7.5"),
    (T4._replace(driver_cuda_major=12), {}, "driver supports CUDA 12, and torch's CUDA 13.0 needs a newer"),
    (T4, {"torch_cuda": None}, "this build of torch has no CUDA"),
    (
        GpuInfo("RTX 5090", (12, 0), 13),
        {"torch_cuda": "12.6", "architectures": ["sm_86", "sm_90"]},
        "RTX 5090 has compute capability 12.0, and this torch was built for sm_86, sm_90",
    ),
]


@pytest.mark.parametrize(("gpu", "builds", "cause"), UNUSABLE_GPUS)
def test_auto_translates_on_the_cpu_with_one_warning(
    gpu, builds, cause, cgx, small_resnet, tmp_path, monkeypatch
):
    install_fake_gpus(monkeypatch, [gpu], **builds)
    result = cgx("translate", bundled.SAMPLES / "cat.jpg", tmp_path, "--model", small_resnet, "--json")
    summary = json.loads(result.stdout)
    assert (summary["device"], summary["translated"]) == ("cpu", 1)
    [warning] = [line for line in result.stderr.splitlines() if line.startswith("Warning")]
    assert cause in warning


@pytest.mark.parametrize(("gpu", "builds", "cause"), UNUSABLE_GPUS)
def test_info_training_and_a_named_device_give_the_cause(gpu, builds, cause, cgx, monkeypatch):
    install_fake_gpus(monkeypatch, [gpu], **builds)
    result = cgx("info")
    assert cause in result.stderr
    assert "Backend torch     works on cpu\n" in result.stdout
    progress = Mock()
    assert resolve_device("auto", progress) == torch.device("cpu")
    assert cause in progress.warn.call_args.args[0]
    with pytest.raises(UnavailableError, match=cause):
        resolve_device("cuda")


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [((8, 9), ["sm_80"]), ((9, 0), ["sm_90a"]), ((13, 0), ["sm_120", "compute_120"]), ((7, 0), ["sm_70"])],
)
def test_a_compatible_architecture_is_used(capability, architectures, monkeypatch):
    install_fake_gpus(monkeypatch, [GpuInfo("GPU", capability, 13)], "12.8", architectures=architectures)
    assert resolve_device("auto") == torch.device("cuda", 0)


def test_ort_does_not_choose_a_gpu_that_its_cuda_version_dropped(monkeypatch):
    install_fake_gpus(monkeypatch, [V100], "12.6", architectures=["sm_70"])
    progress = Mock()
    assert choose_target(model=ONNX_MODEL, progress=progress).device == "cpu"
    assert "ONNX Runtime's CUDA 13.0 needs 7.5" in progress.warn.call_args.args[0]


def test_a_missing_cuda_library_of_ort_is_named(cgx, monkeypatch):
    install_fake_gpus(monkeypatch, [T4])
    failure = "Failed to load libcurand.so.10: cannot open shared object file"
    monkeypatch.setattr(ort_backend.ort, "preload_dlls", lambda: print(failure))
    result = cgx("info")
    assert "Backend ort       works on cpu\n" in result.stdout
    assert failure in result.stderr
    with pytest.raises(UnavailableError, match=r"libcurand.*onnxruntime-gpu\[cuda,cudnn\]"):
        choose_target("ort", "cuda")


def test_the_default_install_has_every_library_that_ort_preloads(capsys):
    if "onnxruntime-gpu" not in metadata.packages_distributions()["onnxruntime"]:
        pytest.skip("needs onnxruntime-gpu")
    dependencies = map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    assert next(item.extras for item in dependencies if item.name == "onnxruntime-gpu") == {"cuda", "cudnn"}
    ort_backend.ort.preload_dlls()
    assert "Failed to load" not in capsys.readouterr().out


def test_install_advice_names_the_interpreter_and_never_this_package():
    words = shlex.split(format_install_command("ray>=2.61,<2.62"))
    assert words == [sys.executable, "-m", "pip", "install", "ray>=2.61,<2.62"]
    assert not [
        path for path in ROOT.glob("cyclegan_export/**/*.py") if "cyclegan-export[" in path.read_text()
    ]


@pytest.fixture
def cuda_on_the_cpu(monkeypatch, tmp_path):
    """Runs CudaBackend's own control flow on CPU tensors. Returns the fake of `torch.cuda.graph`."""
    install_fake_gpus(monkeypatch, [GpuInfo("A100", (8, 0), 13)])
    monkeypatch.setenv("CGX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch_backend, "resolve_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(
        torch_backend,
        "open_torch",
        lambda *arguments: cuda_backend.CudaBackend(*arguments[:3], optimized=arguments[3]),
    )
    monkeypatch.setattr(cuda_backend, "can_compile", lambda device: False)
    allocate = torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *shape, pin_memory=False, **options: allocate(*shape, **options)
    )
    for name in ("Stream", "Event", "CUDAGraph", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    return torch.cuda.graph


def assert_falls_back_once(weights, precision, cause):
    progress = Mock()
    translator = open_translator(find_model(weights), precision=precision, progress=progress)
    batches = list(np.random.default_rng(0).integers(0, 256, (6, 1, 24, 32, 3), np.uint8))
    with ThreadPoolExecutor(2) as pool:
        results = np.stack(list(pool.map(translator, batches)))
    expected = np.stack(list(map(TorchBackend(weights), batches)))
    assert np.abs(results.astype(int) - expected).max() <= (1 if precision == "fp32" else 3)
    [warning] = progress.warn.call_args_list
    assert cause in warning.args[0]
    assert "stock module" in warning.args[0]


def test_a_failed_graph_capture_continues_on_the_stock_module(cuda_on_the_cpu, small_resnet):
    cuda_on_the_cpu.side_effect = RuntimeError("operation not permitted when stream is capturing\nmore")
    assert_falls_back_once(
        small_resnet, "fp32", "(RuntimeError: operation not permitted when stream is capturing)"
    )


def test_a_capture_that_fails_in_mid_job_continues_on_the_stock_module(
    cuda_on_the_cpu, small_resnet, monkeypatch
):
    with monkeypatch.context() as patch:  # Caches a passed parity check, so the next job starts optimized.
        patch.setattr(cuda_backend, "CALLS_BEFORE_A_GRAPH", 100)
        open_translator(find_model(small_resnet), precision="fp32")
    cuda_on_the_cpu.side_effect = RuntimeError("capture invalidated")
    assert_falls_back_once(small_resnet, "fp32", "capture invalidated")


@pytest.mark.parametrize("stage", ["fuse", "norm"])
def test_a_failed_triton_build_continues_on_the_stock_module(
    stage, cuda_on_the_cpu, small_resnet, monkeypatch
):
    fused = pytest.importorskip("cyclegan_export.backends.cuda.fused")
    monkeypatch.setattr(cuda_backend, "can_compile", lambda device: True)
    monkeypatch.setattr(fused, stage, Mock(side_effect=OSError("gcc: cannot find -lcuda")))
    assert_falls_back_once(small_resnet, "fp16", "gcc: cannot find -lcuda")


def test_out_of_memory_is_not_an_optimization_failure(cuda_on_the_cpu, small_resnet):
    backend = cuda_backend.CudaBackend(small_resnet, "cuda", "fp32")
    backend.module = Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(DeviceMemoryError):
        backend(np.zeros((1, 8, 8, 3), np.uint8))


TF32_PROGRAM = """
import contextlib, os, torch
from cyclegan_export.backends.devices import working_on
backends, cudnn = torch.backends, torch.backends.cudnn
torch.cuda.device = lambda device: contextlib.nullcontext()

def read_flags():
    try:
        legacy_flag = cudnn.allow_tf32
    except RuntimeError:
        legacy_flag = None
    return cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision, cudnn.benchmark, legacy_flag

for statement in (
    "pass",
    "cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "cudnn.rnn.fp32_precision = 'ieee'",
):
    if not os.fork():  # The flags cannot be reset to their defaults.
        exec(statement)
        before = read_flags()
        with working_on(torch.device("cuda", 0), one_shape=True):
            precision, _, benchmark, legacy_flag = read_flags()
        is_legacy_flag_usable = legacy_flag is not None or before[3] is None
        print(precision != "tf32", benchmark, is_legacy_flag_usable, read_flags() == before, flush=True)
        os._exit(0)
    os.wait()
"""


def test_tf32_is_off_and_then_restored_whichever_api_the_program_uses():
    output = subprocess.check_output([sys.executable, "-c", TF32_PROGRAM], text=True)
    assert output.splitlines() == ["True True True True"] * 6


def test_mps_out_of_memory_is_a_memory_error_and_other_errors_are_not(small_resnet):
    backend, pixels = TorchBackend(small_resnet), np.zeros((1, 8, 8, 3), np.uint8)
    backend.module = Mock(side_effect=RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"))
    with pytest.raises(DeviceMemoryError):
        backend(pixels)
    backend.module = Mock(side_effect=RuntimeError("shape mismatch"))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        backend(pixels)


def test_one_thread_at_a_time_uses_mps():
    events = []

    def submit_work(_):
        with working_on(torch.device("mps")):
            events.append(threading.get_ident())
            time.sleep(0.005)
            events.append(threading.get_ident())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(submit_work, range(8)))
    assert events[::2] == events[1::2]
