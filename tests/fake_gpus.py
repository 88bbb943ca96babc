"""Fakes what the NVIDIA driver, torch and ONNX Runtime report about GPUs."""

import torch

from cyclegan_export.backends import ort_backend
from cyclegan_export.backends.cuda import driver, support
from cyclegan_export.backends.cuda.driver import GpuInfo

PRELOAD_UNCACHED = ort_backend._preload_cuda_libraries.__wrapped__
T4 = GpuInfo("NVIDIA T4", (7, 5), 13)
ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120")


def install_fake_gpus(monkeypatch, gpus, torch_cuda="13.0", ort_cuda="13.0", architectures=ARCHITECTURES):
    """`torch_cuda` and `ort_cuda` are the CUDA versions of the two builds, or None for a CPU build."""
    providers = [ort_backend.CUDA] * bool(ort_cuda) + [ort_backend.CPU]
    monkeypatch.setattr(driver, "list_gpus", lambda: tuple(gpus))
    monkeypatch.setattr(support, "get_torch_cuda_version", lambda: torch_cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))
    monkeypatch.setattr(ort_backend.ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(ort_backend.ort, "cuda_version", ort_cuda)
    monkeypatch.setattr(ort_backend.ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort_backend, "_preload_cuda_libraries", PRELOAD_UNCACHED)
