from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from cyclegan_export import bundled
from cyclegan_export.backends import torch_backend
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.prepare.auto_precision import AutoPrecisionBackend
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.translator import open_translator
from tests.fake_gpus import T4, install_fake_gpus

SIDE = 96
PHOTOS = [np.asarray(Image.open(path).resize((SIDE, SIDE))) for path in sorted(bundled.SAMPLES.iterdir())]


def make_gradient(start, end):
    line = np.linspace(start, end, SIDE)
    return np.repeat(((line[:, None] + line) / 2).round().astype(np.uint8)[..., None], 3, axis=2)


def make_marked_page():
    page = np.full((SIDE, SIDE, 3), 255, np.uint8)
    page[40, 50] = 254
    return page


SMOOTH_IMAGES = [make_gradient(255, 192), make_gradient(0, 255), make_marked_page(), PHOTOS[0] // 64 + 250]


def compute_psnr(actual, expected):
    return 10 * np.log10(
        255**2 / np.maximum(np.square(actual.astype(float) - expected).mean((1, 2, 3)), 1e-9)
    )


def open_with_rounding(weights, device, precision, optimized):
    """On the CPU, with fp16's rounding at each convolution. Like a third-party graph, it keeps the mean."""
    backend = TorchBackend(weights)
    for layer in backend.module.modules():
        if precision == "fp16" and isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            layer.register_forward_hook(lambda _, __, output: output.half().float())
    backend.module.any_size.network.train()
    return backend


def test_auto_holds_the_fp16_tolerance_on_images_where_fp16_does_not(monkeypatch, tmp_path):
    install_fake_gpus(monkeypatch, [T4])
    monkeypatch.setenv("CGX_CACHE", str(tmp_path))
    monkeypatch.setattr(torch_backend, "open_torch", open_with_rounding)
    model, images = find_model("bundled"), np.stack([*PHOTOS, *SMOOTH_IMAGES])
    expected = TorchBackend(model.path)(images)
    assert compute_psnr(open_translator(model, precision="fp16")(images), expected).min() < 45
    translator = open_translator(model)
    assert translator.precision == "fp16"
    assert compute_psnr(translator(images), expected).min() >= 45


def test_the_precision_of_an_image_does_not_depend_on_its_batch():
    open_fp32 = Mock(return_value=lambda pixels: np.full_like(pixels, 32))
    backend = AutoPrecisionBackend(lambda pixels: np.full_like(pixels, 16), open_fp32)
    assert backend(np.stack(PHOTOS))[:, 0, 0, 0].tolist() == [16] * 3
    open_fp32.assert_not_called()
    images, expected = np.stack([*PHOTOS, *SMOOTH_IMAGES]), np.array([16] * 3 + [32] * 4)
    random = np.random.default_rng(0)
    for _ in range(20):
        indices = random.integers(len(images), size=random.integers(1, 6))
        assert backend(images[indices])[:, 0, 0, 0].tolist() == expected[indices].tolist()
    open_fp32.assert_called_once()


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 40), (40, 2)])
def test_a_tiny_image_is_translated(size):
    pixels = np.zeros((2, *size, 3), np.uint8)
    backend = AutoPrecisionBackend(Mock(), lambda: np.invert)
    assert np.array_equal(backend(pixels), np.full_like(pixels, 255))
