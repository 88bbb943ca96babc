import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cyclegan_export import bundled
from cyclegan_export.backends.cuda.backend import CudaBackend
from cyclegan_export.backends.cuda.fallback import FallbackBackend
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import DeviceMemoryError
from cyclegan_export.images.read import read_picture
from cyclegan_export.models.spec import ResnetSpec, UnetSpec

pytest.importorskip("triton")

SPECS = [
    ResnetSpec(width=16, blocks=2),
    ResnetSpec(width=16, blocks=1, padding="zeros", upsample="nearest"),
    UnetSpec(width=16, levels=3),
]
INTERPRETED = """
import copy, torch
from cyclegan_export.backends.cuda.fused import fuse
from cyclegan_export.models.spec import ResnetSpec, UnetSpec
from cyclegan_export.models.weights import build_generator
torch.manual_seed(0)
resnets = ResnetSpec(width=3, blocks=2, out_channels=1), ResnetSpec(width=2, blocks=0)
for spec in *resnets, UnetSpec(width=3, levels=3):
    plain, maps = build_generator(spec).eval().requires_grad_(False), torch.rand(2, 3, 16, 24)
    fused = fuse(copy.deepcopy(plain), torch.float32)
    torch.testing.assert_close(fused(maps), plain(maps), atol=1e-4, rtol=0)
"""


def crops(count, height, width, start=0):
    picture = read_picture(bundled.SAMPLES / "cat.jpg").pixels
    return np.stack([picture[i : i + height, 9 * i : 9 * i + width] for i in range(start, start + count)])


def worst_psnr(results, expected):
    error = ((results.astype(float) - expected) ** 2).mean((1, 2, 3)).max()
    return 10 * np.log10(255**2 / max(error, 1e-9))


def test_fused_generators_match_the_plain_ones_in_tritons_interpreter():
    subprocess.run(
        [sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.gpu
def test_the_norm_holds_in_fp16_on_a_million_pixels_with_a_large_mean():
    from cyclegan_export.backends.cuda.norm import norm

    torch.manual_seed(0)
    maps = (torch.randn(2, 16, 1000, 1000, device="cuda") * 300 + 9000).half()
    torch.testing.assert_close(norm(maps).double(), F.instance_norm(maps.double()), atol=4e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_graphs_and_threads_keep_each_batch_its_own_result(make_weights, spec, precision):
    weights = make_weights(spec)
    batches = [crops(3, 61, 83, start) for start in range(8)] + [crops(1, 40 + i, 64) for i in range(5)] * 2
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(CudaBackend(weights, "cuda", precision), batches + batches[:4]))
    for result, expected in zip(results, map(TorchBackend(weights), batches + batches[:4]), strict=True):
        if precision == "fp32":
            assert np.abs(result.astype(int) - expected).max() <= 1
        else:
            assert worst_psnr(result, expected) >= 45


@pytest.mark.gpu
def test_a_faint_picture_keeps_its_detail_in_fp16(make_weights):
    weights, faint = make_weights(SPECS[0]), crops(1, 64, 64) // 32 + 240
    assert worst_psnr(CudaBackend(weights, "cuda", "fp16")(faint), TorchBackend(weights)(faint)) >= 45


@pytest.mark.gpu
def test_the_backend_goes_on_after_running_out_of_memory(make_weights):
    weights, small = make_weights(SPECS[0]), crops(2, 64, 64)
    backend = CudaBackend(weights, "cuda", "fp16")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (256 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(DeviceMemoryError):
            backend(np.tile(small, (8, 32, 32, 1)))
        assert worst_psnr(backend(small), TorchBackend(weights)(small)) >= 45
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_a_really_invalidated_capture_leaves_the_gpu_usable(make_weights, monkeypatch):
    weights, progress, batch = make_weights(SPECS[0]), Mock(), crops(2, 64, 64)
    forward = CudaBackend.forward

    def synchronize_then_forward(backend, pixels):
        pixels.sum().item()  # Illegal during a capture.
        return forward(backend, pixels)

    monkeypatch.setattr(CudaBackend, "forward", synchronize_then_forward)
    backend = FallbackBackend(lambda optimized: CudaBackend(weights, optimized=optimized), progress)
    for _ in range(5):
        assert worst_psnr(backend(batch), TorchBackend(weights)(batch)) >= 45
    progress.warn.assert_called_once()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
