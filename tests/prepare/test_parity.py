import math
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.torch import load_file

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.bundled import SAMPLES
from cyclegan_export.errors import CheckError, ModelError
from cyclegan_export.models.card import read_card
from cyclegan_export.models.weights import save_weights
from cyclegan_export.prepare import parity as parity_module
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.parity import (
    Parity,
    check_once,
    check_parity,
    load_reference,
    measure_parity,
    probes,
    remembered,
)


@pytest.fixture
def model(small_resnet, tmp_path):
    return find_model(small_resnet, runs=tmp_path)


@pytest.mark.parametrize(
    ("precision", "levels", "share", "passes"),
    [
        ("fp32", 1, 1.0, True),
        ("fp32", 2, 0.01, False),
        ("fp16", 2, 0.51, True),  # 45 dB is a mean square of 2.056.
        ("fp16", 2, 0.52, False),
        ("bf16", 3, 0.72, True),  # 40 dB is one of 6.5025.
        ("bf16", 3, 0.73, False),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_tolerances_hold_for_the_worst_picture(precision, levels, share, passes, sign):
    expected = np.full((8, 10, 10, 1), 100, np.uint8)
    result = expected.copy()
    result[3].flat[: round(100 * share)] = 100 + sign * levels
    parity = measure_parity([expected, result, expected], [expected] * 3, precision)
    assert (parity.passed, parity.worst_difference) == (passes, levels)
    assert parity.psnr == pytest.approx(20 * math.log10(255 / (levels * share**0.5)))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_probes_are_real_pictures_at_odd_sizes_and_in_a_batch(model, channels):
    batches = probes(replace(model, in_channels=channels))
    assert {batch.shape[3] for batch in batches} == {channels}
    assert {len(batch) for batch in batches} == {1, 2}
    assert all(batch.shape[1] % 4 and batch.shape[2] % 4 for batch in batches)
    assert all(picture.std() > 20 for batch in batches for picture in batch)


@pytest.mark.parametrize(
    "fault",
    [
        lambda result: result[..., ::-1],
        lambda result: result[:1].repeat(len(result), axis=0),
        lambda result: result[:, : result.shape[1] // 4 * 4],
        lambda result: result.astype(np.float32),
    ],
    ids=["channels swapped", "batch ignored", "cropped", "not uint8"],
)
def test_a_faulty_backend_fails(model, fault):
    sound = TorchBackend(model.path)
    assert check_parity(sound, model, "fp32").psnr == math.inf
    with pytest.raises(CheckError, match="parity check"):
        check_parity(lambda pixels: fault(sound(pixels)), model, "fp32")


def test_both_outcomes_are_remembered(tmp_path):
    passing, failing = (
        Mock(return_value=Parity("fp32", 0, math.inf)),
        Mock(side_effect=CheckError("Too far.")),
    )
    for _ in range(2):
        assert remembered([tmp_path, "passing"], passing) == Parity("fp32", 0, math.inf)
        with pytest.raises(CheckError, match="Too far"):
            remembered([tmp_path, "failing"], failing)
    assert (passing.call_count, failing.call_count) == (1, 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_only_fp32_is_checked_on_low_contrast_probes(model, tmp_path, precision):
    correct = TorchBackend(model.path)

    def translate(pixels):
        return correct(pixels) if pixels[0].std() > 1 else ~correct(pixels)

    with pytest.raises(CheckError, match="fp32 allows 1") if precision == "fp32" else nullcontext():
        check_once(translate, model, precision, "cpu", tmp_path)


def test_probe_is_omitted_where_the_reference_is_inexact(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CGX_CACHE", str(tmp_path))
    exact_call, random = TorchBackend.__call__, np.random.default_rng(0)

    def call_with_noise_on_dark_images(backend, pixels):
        output = exact_call(backend, pixels)
        is_dark = pixels.max(axis=(1, 2, 3)) < 8
        output[is_dark] ^= random.integers(0, 4, output[is_dark].shape, np.uint8)
        return output

    monkeypatch.setattr(TorchBackend, "__call__", call_with_noise_on_dark_images)
    check_once(TorchBackend(model.path), model, "fp32", "cpu")
    ((batch, _),) = load_reference(model, "cpu").low_contrast
    assert [image.max() for image in batch] == [250]


def test_decoder_change_does_not_fail_a_correct_backend(model, tmp_path, monkeypatch):
    backend, decode = Mock(side_effect=TorchBackend(model.path)), parity_module.probe
    check_once(backend, model, "fp32", "cpu", tmp_path, "first backend")
    first_call_count = backend.call_count
    monkeypatch.setattr(parity_module, "probe", lambda *arguments: decode(*arguments) ^ 3)
    check_once(backend, model, "fp32", "cpu", tmp_path, "second backend")
    assert backend.call_count == 2 * first_call_count > 0


def test_fp32_failure_is_checked_again(model, tmp_path):
    with pytest.raises(CheckError):
        check_once(np.invert, model, "fp32", "cpu", tmp_path)
    repaired = Mock(side_effect=TorchBackend(model.path))
    check_once(repaired, model, "fp32", "cpu", tmp_path)
    assert repaired.called


def save_modified_weights(source, destination, name, modify):
    weights = load_file(source)
    modify(weights[name])
    save_weights(destination, weights, read_card(source))
    return destination


DEFECTS = {
    "NaN weight": (
        "head.conv.bias",
        lambda tensor: tensor[:1].fill_(math.nan),
        "weights that are not finite",
    ),
    "overflow": ("downs.1.conv.weight", lambda tensor: tensor.sign_().mul_(3e38), "overflow in fp32"),
    "one channel overflows": ("head.conv.weight", lambda tensor: tensor[0].fill_(3e38), "overflow in fp32"),
    "saturation": ("head.conv.bias", lambda tensor: tensor.fill_(1e30), "its output is constant"),
    "dead layer": ("stem.conv.weight", lambda tensor: tensor.zero_(), "its output is constant"),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_defective_weights_fail_against_themselves(small_resnet, tmp_path, defect):
    name, modify, message = DEFECTS[defect]
    path = save_modified_weights(small_resnet, tmp_path / "ab.safetensors", name, modify)
    with pytest.raises(ModelError, match=message):
        check_parity(TorchBackend(path), find_model(path, runs=tmp_path), "fp32")


@pytest.mark.parametrize("backend", ["torch", "ort"])
def test_translate_with_a_nan_weight_writes_nothing(cgx, small_resnet, tmp_path, backend):
    name, modify, message = DEFECTS["NaN weight"]
    path = save_modified_weights(small_resnet, tmp_path / "ab.safetensors", name, modify)
    result = cgx("translate", SAMPLES, tmp_path / "out", "--model", path, "--backend", backend)
    assert (result.exit_code, message in result.stderr, "Warning" in result.stderr) == (2, True, False)
    assert not list(tmp_path.glob("out/*.png"))
